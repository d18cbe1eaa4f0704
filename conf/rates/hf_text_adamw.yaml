# @package _global_
defaults:
  - hf_shakespeare_adamw
