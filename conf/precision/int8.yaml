defaults:
  - fp8_current

name: int8 # 8-bit integers, with a scale for each row along a matmul's inner dimension
format: int8 # its only format
