defaults:
  - fp32

name: bf16 # autocast
