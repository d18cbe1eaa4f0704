# @package _global_
optimizer:
  lr: 0.01
  momentum: 0.0
