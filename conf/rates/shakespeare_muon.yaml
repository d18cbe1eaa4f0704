# @package _global_
optimizer:
  lr: 0.035
  weight_decay: 0.04
  momentum: 0.85
  adamw_lr: 0.015
