defaults:
  - fp8_current

name: mxfp8 # a power-of-two scale for every 32 values along a matmul's inner dimension
format: e4m3 # the format of all operands, gradients included
scale_rule: mx_ceil # mx_ceil rounds scales up, as cuBLAS does; mx_floor rounds down, as OCP 1.0 does, and can clip
