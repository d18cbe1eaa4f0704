# @package _global_
optimizer:
  lr: 0.005
  beta2: 0.99
  weight_decay: 0.1
