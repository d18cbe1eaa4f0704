# @package _global_
optimizer:
  lr: 0.12
  momentum: 0.7
  weight_decay: 0.05
  adamw_lr: 0.02
