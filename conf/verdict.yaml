defaults:
  - train
  - _self_

verdict:
  margin: 0.0025 # the largest gap in the test score that does not matter, as a share of the baseline's
  max_seeds: 20 # a candidate that is undecided after so many stays so
  across: null # a second swept key, such as the length, with a verdict at each of its values and a trend over them
  tune: null # a swept key, such as optimizer.lr, for which the baseline and each candidate get their own best value
  tuning_seeds: 3 # how many seeds each of those values is tried on; the verdict is then taken on others
  rescore: auto # also score a candidate's weights in the baseline's precision; auto leaves out a script, which would train again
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
        python -m experiments.verdict model=gpt precision=fp32,nvfp4 data.train_tokens=100000,400000 verdict.across=data.train_tokens
        python -m experiments.verdict precision=fp32,nvfp4 'script.score=val loss' -- python train.py

      It exits 0 if every candidate is the same or better, and 1 otherwise.
      Running a command again with the same output_dir resumes it.
