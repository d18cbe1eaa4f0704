# @package _global_
data:
  name: digits # 8x8 images that ship with scikit-learn
train:
  epochs: 40
