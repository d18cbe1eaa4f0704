# @package _global_
train:
  epochs: 25
  batch_size: 64
  clip_norm: 1.0
  eval_every: 115
schedule:
  name: cosine
  warmup_steps: 50
