defaults:
  - torchrun

name: deepspeed # the same, started by DeepSpeed
