# @package _global_
# Sixteen small MLPs, each on a bootstrap resample of two spirals. After Will Whitney's vmap ensembles.
defaults:
  - override /model: mlp

ensemble:
  sampling: bootstrap
