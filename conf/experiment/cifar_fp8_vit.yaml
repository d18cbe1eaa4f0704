# @package _global_
# A small ViT on CIFAR-10, with FP8 matmuls inside an fp16 model. After MS-AMP's DeepSpeed example.
defaults:
  - override /model: vit
  - override /precision: fp8
