name: wandb # one run for each job, grouped by sweep
project: null # the project's name; null leaves the choice to wandb, which reads WANDB_PROJECT
offline: false # true only writes to wandb/ in the run folder, for `wandb sync`
