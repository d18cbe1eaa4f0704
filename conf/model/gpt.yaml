# @package _global_
defaults:
  - override /data: shakespeare
  - override /optimizer: adamw

model:
  name: gpt # a decoder with rotary positions, QK-norm and squared ReLU
  width: 128 # of a token
  depth: 2 # blocks
  heads: 4 # of attention
  dropout: 0.0 # of each branch's output
  token_shift: false # each branch takes half of a token's features from the token before it, which suits characters
