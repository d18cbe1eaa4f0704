# @package _global_
# One matmul on 8 replicas: X in 2 row shards, W in 4 column shards. After PopTorch's replica-grouping test.
defaults:
  - override /model: gemm

layout:
  replicas: 8
  inputs: {kind: consecutive, size: 4}
  weights: [{name: W, kind: orthogonal, size: 2}]
