# @package _global_
model:
  patch: 4
train:
  epochs: 40
  batch_size: 128
  clip_norm: 1.0
schedule:
  name: cosine
  warmup_steps: 50
