# @package _global_
optimizer:
  weight_decay: 0.1
