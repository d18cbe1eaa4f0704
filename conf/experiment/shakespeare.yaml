# @package _global_
# A small GPT on the characters of Tiny Shakespeare. After nanoGPT's example for a CPU.
defaults:
  - override /model: gpt
