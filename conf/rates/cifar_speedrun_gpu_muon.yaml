# @package _global_
optimizer:
  lr: 0.24
  momentum: 0.6
  adamw_lr: 0.04
