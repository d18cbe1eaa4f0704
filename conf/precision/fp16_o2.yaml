defaults:
  - fp16

name: fp16_o2 # apex's O2: the whole model but BatchNorm in fp16, with fp32 master weights
