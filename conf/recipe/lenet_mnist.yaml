# @package _global_
train:
  epochs: 6
  batch_size: 64
  log_every: 10
