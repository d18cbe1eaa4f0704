# @package _global_
train:
  epochs: 3
  batch_size: 16
  eval_batch_size: 32
  clip_norm: 1.0
  log_every: 10
schedule:
  name: linear
