defaults:
  - nvfp4

name: nvfp4_4over6 # as nvfp4, but a block of the input or the weight is scaled to 4 where that errs less than 6
