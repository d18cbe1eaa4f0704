defaults:
  - torchrun

name: deepspeed # several ranks on this machine, started by DeepSpeed
