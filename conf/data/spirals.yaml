# @package _global_
data:
  name: spirals # generated points on two spirals
  size: 100 # the number of training points
  test_size: 2000 # test points, drawn afresh
  rotations: 1.0 # how often each arm goes round
  noise: 0.05 # the standard deviation of a point around its arm
train:
  epochs: 2000
  batch_size: 100
