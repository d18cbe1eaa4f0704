name: cosine
cooldown: null
