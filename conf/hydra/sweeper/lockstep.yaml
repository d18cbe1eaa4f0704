_target_: hydra_plugins.lockstep_sweeps.LockstepSweeper
params: null # overrides to sweep over, as a mapping, for a sweep that is kept in a file
max_batch_size: null # the most jobs that hydra/launcher is given at a time
