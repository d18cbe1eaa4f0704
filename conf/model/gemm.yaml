# @package _global_
defaults:
  - override /data: described

model:
  name: gemm # mean((X W) ** 2), with W in column shards if layout.weights groups it
  columns: 56 # the columns of the whole W
