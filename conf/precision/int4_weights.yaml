defaults:
  - fp8_current

name: int4_weights # quantisation-aware training: only the weights are rounded, to 4-bit integers
format: int4 # its only format
stochastic_rounding: false # it rounds no gradient
group_size: 32 # weights of one row that share a scale
