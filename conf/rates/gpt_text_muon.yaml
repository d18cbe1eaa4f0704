# @package _global_
defaults:
  - gpt_shakespeare_muon
