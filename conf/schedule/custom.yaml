name: custom
cooldown: null
