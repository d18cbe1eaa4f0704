defaults:
  - auto

name: ddp # every rank holds the whole model, or the whole ensemble
