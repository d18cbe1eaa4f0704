# @package _global_
train:
  epochs: 2
  batch_size: 16
  clip_norm: 1.0
  eval_batch_size: 100
schedule:
  warmup_steps: 1000
  warmup: log
