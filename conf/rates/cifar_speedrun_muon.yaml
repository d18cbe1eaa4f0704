# @package _global_
optimizer:
  lr: 0.13
  weight_decay: 0.04
  adamw_lr: 0.03
