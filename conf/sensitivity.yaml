defaults:
  - train
  - _self_
  - override hydra/sweeper: basic

sensitivity:
  share: 0.6 # the share of the FLOPs of weight matmuls and convolutions that the plan keeps in the low precision
  batches: 8 # how many batches each matmul is tried on, spread over one training in fp32
  groups: 24 # a model with more layers than this is measured in so many groups of layers

hydra:
  help:
    template: |
      Rank the layers and their three matmuls by the damage that a low precision does there, and plan which to spare.

      Usage: python -m experiments.sensitivity precision=CHOICE [GROUP=CHOICE ...] [KEY=VALUE ...] [-- COMMAND]

      Groups
      ${groups:}

      Examples
        python -m experiments.sensitivity model=gpt precision=nvfp4
        python -m experiments.sensitivity model=vit data=digits precision=mxfp4 sensitivity.share=0.8
        python -m experiments.sensitivity precision=nvfp4 -- python train.py

      It trains once, in fp32; train.max_steps shortens that.
