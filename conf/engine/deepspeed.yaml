defaults:
  - auto

name: deepspeed # ZeRO, under any launcher
