# @package _global_
# A small GPT on the characters of Tiny Shakespeare, with Muon. After nanoGPT and modded-nanogpt.
defaults:
  - override /model: gpt
  - override /optimizer: muon
