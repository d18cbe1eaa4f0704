# @package _global_
train:
  epochs: 4
  batch_size: 24
  log_every: 1
