defaults:
  - train
  - _self_
  - override hydra/sweeper: basic

parity:
  steps: 5 # how many steps are compared
  tolerance: null # the largest relative error allowed in any tensor; null follows from the precision
  output_tolerance: null # the tolerance of the loss, the layers' outputs and the buffers alone
  gradient_tolerance: null # the tolerance of the gradients alone
  update_tolerance: null # the tolerance of the updates alone

hydra:
  help:
    template: |
      Train a configuration beside plain fp32 PyTorch on the CPU, and name the first layer that departs.

      Usage: python -m experiments.parity [GROUP=CHOICE ...] [KEY=VALUE ...]

      Groups
      ${groups:}

      Examples
        python -m experiments.parity model=vit data=digits precision=fp8
        python -m experiments.parity model=lenet data=digits launcher=deepspeed
        python -m experiments.parity experiment=ipu_replication parity.tolerance=1e-5

      Add --cfg job to see every key of a command.
