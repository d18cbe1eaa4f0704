defaults:
  - auto

name: fsdp # FSDP2: the ranks divide weights, gradients and moments
