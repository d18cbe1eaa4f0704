# @package _global_
# The CNN in the size of airbench94. Its length and rates are not tuned.
defaults:
  - override /model: cnn
  - override /precision: bf16

model:
  channels: [64, 256, 256]
  stride: 1
  average_flips: true
data:
  crop: 2
  flip: alternating
train:
  epochs: 8
  batch_size: 2000
  eval_batch_size: 2000
