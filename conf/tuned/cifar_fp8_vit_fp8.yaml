# @package _global_
precision:
  around: fp16_o2
  level: O3
  initial_scale: 32768
  growth_interval: 500
  hysteresis: 2
