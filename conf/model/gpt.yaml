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
  experts: 0 # above 0, a mixture of so many experts takes the place of each MLP
  active_experts: 2 # that a token goes through; together they are as wide as the MLP
  balancing: 0.01 # the weight of the loss that spreads the tokens over the experts
