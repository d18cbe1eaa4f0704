_target_: hydra_plugins.lockstep_sweeps.LockstepSweeper
params: null # overrides to sweep over, as a mapping, for a sweep that is kept in a file
