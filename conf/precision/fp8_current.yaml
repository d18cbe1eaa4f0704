defaults:
  - fp16

name: fp8_current # one scale a tensor, from the tensor itself
format: hybrid # hybrid (E4M3 forward, E5M2 gradients), e4m3 (the default for row-wise and mxfp8) or, for mxfp4, e2m1
around: auto # fp32, bf16, fp16 or fp16_o2 for all but the matmuls; auto is bf16 on CUDA, else fp32
include: null # patterns for the linear layers to convert; null is the ViT's blocks, and all in other models
exclude: [] # patterns for those to leave alone
stochastic_rounding: false # of the gradients; mxfp4 turns it on
