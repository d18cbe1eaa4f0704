# @package _global_
# The CNN with Muon, for two CPU cores. After airbench, and tuned on a tenth of the training images.
defaults:
  - override /model: cnn
  - override /optimizer: muon

model:
  activation: silu
  average_flips: true
data:
  flip: alternating
optimizer:
  lr: 0.12
  momentum: 0.7
  weight_decay: 0.05
  adamw_lr: 0.02
schedule:
  name: linear
  warmup_steps: 0
train:
  epochs: 5
  batch_size: 250
  label_smoothing: 0.2
  eval_batch_size: 250
  eval_every: 1000
