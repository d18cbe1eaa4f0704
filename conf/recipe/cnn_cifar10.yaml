# @package _global_
schedule:
  name: linear
train:
  epochs: 5
  batch_size: 250
  label_smoothing: 0.2
  eval_batch_size: 250
  eval_every: 1000
