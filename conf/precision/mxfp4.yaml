defaults:
  - fp8_current

name: mxfp4 # as mxfp8, in four bits
format: e2m1
stochastic_rounding: true
