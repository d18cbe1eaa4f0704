defaults:
  - fp8_current

name: fp8_rowwise # a power-of-two scale for each row along a matmul's inner dimension
format: e4m3 # the format of all operands, gradients included
