name: linear
cooldown: null
