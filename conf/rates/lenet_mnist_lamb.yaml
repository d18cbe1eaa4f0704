# @package _global_
optimizer:
  lr: 0.0025
  weight_decay: 0.01
