defaults:
  - mxfp8

name: mxfp4 # as mxfp8, in four bits
format: e2m1 # the only four-bit format
stochastic_rounding: true # rounding to nearest would bias four-bit gradients
