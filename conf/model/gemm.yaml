# @package _global_
defaults:
  - override /data: described

model:
  name: gemm # mean((X W) ** 2), with W in column shards if layout.weights groups it
  columns: 56 # of the whole W
