name: optuna # the swept keys become the search space of Optuna's TPE sampler
trials: 64 # the number of trials in all
batch: 16 # trials that are drawn and run together
seed: 0 # the seed of the sampler
rungs: 0 # prune each batch at this many rungs, as search=halving does
factor: 3 # one trial in this many passes a rung
