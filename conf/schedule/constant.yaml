name: constant
cooldown: null
