# @package _global_
train:
  epochs: 2000
  batch_size: 100
ensemble:
  size: 16
