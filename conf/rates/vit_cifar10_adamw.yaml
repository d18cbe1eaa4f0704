# @package _global_
optimizer:
  lr: 0.001
  beta1: 0.8
  weight_decay: 3.0e-7
