# @package _global_
defaults:
  - override /data: shakespeare
  - override /optimizer: adamw

model:
  name: gpt # a decoder with rotary positions, QK-norm and squared ReLU
  width: 128 # the features of a token
  depth: 2 # the number of blocks
  heads: 4 # the number of attention heads
  dropout: 0.0 # the dropout rate of each branch's output
  token_shift: false # each branch takes half of a token's features from the token before it, which suits characters
  experts: 0 # if above 0, a mixture of so many experts takes the place of each MLP
  active_experts: 2 # how many experts a token goes through; together they are as wide as the MLP
  balancing: 0.01 # the weight of the loss that spreads the tokens over the experts
