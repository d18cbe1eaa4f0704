defaults:
  - fp8_current

name: nvfp4 # four bits with an E4M3 scale for every 16 values, 16x16 weight tiles, and a Hadamard transform
format: e2m1 # the only four-bit format
stochastic_rounding: true # rounding to nearest would bias four-bit gradients
