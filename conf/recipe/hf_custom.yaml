# @package _global_
defaults:
  - hf_csv
