# @package _global_
optimizer:
  momentum: 0.9
  adamw_lr: 0.005
