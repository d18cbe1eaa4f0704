defaults:
  - bf16

name: bf16_o2 # the whole model but BatchNorm in bf16, with fp32 master weights: FSDP2's usual mixed precision
