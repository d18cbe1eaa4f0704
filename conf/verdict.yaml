defaults:
  - train
  - _self_

verdict:
  margin: 0.0025 # the largest gap in test loss that does not matter, as a share of the baseline's
  max_seeds: 20 # a candidate that is undecided after so many stays so
  allow_other_test: false # true compares losses although the key changes the test samples or the loss
  parallel: true # under launcher=local on a CPU, each core trains a job of its own where that ends sooner

hydra:
  help:
    template: |
      Train a baseline and its candidates on the same seeds, until each is the same, worse or better.

      Usage: python -m experiments.verdict KEY=BASELINE,CANDIDATE[,...] [GROUP=CHOICE ...] [KEY=VALUE ...] [-- COMMAND]

      Groups
      ${groups:}

      Examples
        python -m experiments.verdict model=gpt precision=fp32,fp8_current,nvfp4
        python -m experiments.verdict model=lenet data=digits optimizer=adamw,muon verdict.margin=0.05
        python -m experiments.verdict model=gpt train.accumulate=1,4 verdict.max_seeds=5
        python -m experiments.verdict precision=fp32,nvfp4 'script.score=val loss' -- python train.py

      It exits 0 if every candidate is the same or better, and 1 otherwise.
      Running a command again with the same output_dir resumes it.
