# @package _global_
# `shakespeare` in the size of nanoGPT's recipe for an A100. Its length and rates are
# not tuned.
defaults:
  - override /model: gpt
  - override /optimizer: muon
  - override /precision: bf16

model:
  width: 384
  depth: 6
  heads: 6
  dropout: 0.2
  token_shift: true
data:
  context: 256
train:
  epochs: 10
  batch_size: 64
