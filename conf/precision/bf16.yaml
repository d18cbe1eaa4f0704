defaults:
  - fp32

name: bf16 # torch's autocast to bf16
