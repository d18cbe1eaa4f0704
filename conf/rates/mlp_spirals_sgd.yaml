# @package _global_
optimizer:
  lr: 0.2
  momentum: 0.0
