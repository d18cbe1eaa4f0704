# @package _global_
precision:
  loss_scale: 1024
