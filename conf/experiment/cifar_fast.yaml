# @package _global_
# The ViT for a small budget, tuned in FP8 on a tenth of the training images: a CNN stem leaves it 17 tokens, not 257.
defaults:
  - override /model: vit
  - override /precision: fp8
  - override /schedule: linear

model:
  backbone: [32, 64, 128]
  patch: 1
  width: 64
  depth: 2
  heads: 4
  mlp_ratio: 2.0
data:
  flip: true
optimizer:
  lr: 0.003
  weight_decay: 0.05
schedule:
  warmup: linear
  warmup_steps: 100
train:
  epochs: 3
  batch_size: 128
  eval_batch_size: 500
  # Compiling would take longer than the run.
  compile: false
