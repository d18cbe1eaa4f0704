defaults:
  - fp8_current

name: mxfp8 # a power-of-two scale for every 32 values along a matmul's inner dimension
format: e4m3 # for the gradients too
