# @package _global_
schedule:
  name: linear
  warmup_steps: 20
