# @package _global_
optimizer:
  lr: 0.03
  weight_decay: 0.05
  adamw_lr: 0.015
