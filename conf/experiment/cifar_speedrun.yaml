# @package _global_
# The CNN on CIFAR-10, with Muon, for two CPU cores that multiply bf16. After airbench, and tuned on a tenth of the training images.
# It is scored only at the end.
defaults:
  - override /model: cnn
  - override /precision: bf16

model:
  average_flips: true
  average_shifts: true
data:
  crop: 1
  flip: alternating
  shrink_until: 0.6
train:
  epochs: 12
  batch_size: 400
  eval_every: 2000
