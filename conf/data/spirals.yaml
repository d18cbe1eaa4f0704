# @package _global_
data:
  name: spirals
  size: 100 # training points
  test_size: 2000 # test points, drawn afresh
  rotations: 1.0 # of each arm
  noise: 0.05 # standard deviation
train:
  epochs: 2000
  batch_size: 100
