# @package _global_
defaults:
  - override /data: mnist
  - override /optimizer: lamb

model:
  name: lenet # two convolutions and two linear layers
  channels: [20, 50] # the channels of the two 5x5 convolutions
  hidden: 500 # the width of the hidden linear layer
