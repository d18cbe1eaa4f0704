# Hydra's own settings. Unless asked to, it writes nothing: a run folder belongs to whoever holds its lock.
defaults:
  - override hydra/sweeper: lockstep
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: . # any other is the run folder, as output_dir is
  sweep:
    dir: ${output_dir}
  job:
    chdir: false
    config:
      override_dirname:
        exclude_keys: [output_dir, script.command]
  callbacks:
    output_folder:
      _target_: lockstep.experiments.config.output_folder.OutputFolder
  help:
    template: |
      Train a model, an ensemble or a sweep.

      Usage: python -m experiments.train [-m] [GROUP=CHOICE ...] [KEY=VALUE ...] [-- COMMAND]

      Groups
      ${groups:}

      Examples
        python -m experiments.train                                     the spirals ensemble
        python -m experiments.train model=vit data=digits precision=fp8 needs no download
        python -m experiments.train model=vit precision=fp8             CIFAR-10
        python -m experiments.train experiment=mnist_lamb output_dir=outputs/mnist
        python -m experiments.train -m launcher=fused optimizer.lr=0.05,0.1,0.2 seed=0,1,2
        python -m experiments.train precision=nvfp4 -- python train.py  your own script

      Running a command again with the same output_dir resumes it.
      Add --cfg job to see every key of a command, or --hydra-help for Hydra's flags.
