# @package _global_
# A small GPT on the characters of Tiny Shakespeare, with Muon, for two CPU cores. After nanoGPT and modded-nanogpt,
# and tuned on the last twentieth of the training text.
defaults:
  - override /model: gpt
  - override /optimizer: muon

model:
  width: 80
  heads: 2
  token_shift: true
data:
  context: 128
schedule:
  warmup_steps: 0
train:
  epochs: 2
  eval_batch_size: 64
  eval_every: null
