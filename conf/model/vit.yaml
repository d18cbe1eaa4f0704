# @package _global_
defaults:
  - override /data: cifar10
  - override /optimizer: adamw

model:
  name: vit # a vision transformer
  patch: 2 # the side of a patch, in pixels
  width: 32 # the features of a token
  depth: 4 # the number of blocks
  heads: 2 # the number of attention heads
  mlp_ratio: 4.0 # the hidden width of a block's MLP, over the token's
  qkv_bias: true # a bias on queries, keys and values
  attention_scale: null # multiplies the attention logits; null is 1 / sqrt(width / heads)
  dropout: 0.0 # the dropout rate of the embedded tokens, the MLP's hidden layer and each branch's output
  attention_dropout: 0.0 # the dropout rate of the attention weights
  drop_path: 0.0 # stochastic depth, per sample, rising linearly from 0 in the first block to this in the last
  activation: gelu_tanh # relu, gelu, gelu_tanh, silu or tanh
  norm: layer # layer or rms
  backbone: [] # the channels of CNN stages (3x3, stride 2, BatchNorm, ReLU) whose features are patched in place of pixels
  checkpointing: false # recompute each block in the backward pass, to save memory
  head: true # false takes the class token itself as the class scores
