name: cosine # the rate falls to zero along half a cosine
cooldown: null
