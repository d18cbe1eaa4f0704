# @package _global_
train:
  epochs: 1
  batch_size: 8
  clip_norm: 1.0
  log_every: 10
schedule:
  name: linear
