defaults:
  - adam

name: adamw
weight_decay: 0.01 # decoupled: each step takes lr * weight_decay of the weight
