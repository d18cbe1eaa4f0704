defaults:
  - adam

name: adamw # Adam with decoupled weight decay
weight_decay: 0.01 # decoupled: each step takes lr * weight_decay of the weight
