name: linear # the rate falls to zero along a straight line
cooldown: null
