# @package _global_
defaults:
  - override /data: cifar10
  - override /optimizer: muon

model:
  name: cnn # a CNN after airbench: whitened 2x2 patches, then stages of two 3x3 convolutions with BatchNorm
  channels: [32, 64, 128] # the channels of the stages, each of which halves the image
  stride: 2 # the stride of the patches: 2 halves the image at once, and 1 keeps its size, for four times the arithmetic
  activation: silu # relu, gelu, gelu_tanh, silu or tanh
  average_flips: false # true averages the scores of each image and its mirror image, in evaluation
  average_shifts: false # true also averages over the image moved by one pixel up and left, and by one down and right
