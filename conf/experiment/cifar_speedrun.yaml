# @package _global_
# The CNN on CIFAR-10, with Muon, for two CPU cores. After airbench, and tuned on a tenth of the training images.
defaults:
  - override /model: cnn

model:
  average_flips: true
data:
  flip: alternating
