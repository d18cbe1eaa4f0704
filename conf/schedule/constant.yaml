name: constant # the rate stays at optimizer.lr
cooldown: null
