name: optuna # the swept keys become the search space of Optuna's TPE sampler
trials: 64 # in all
batch: 16 # trials that are drawn and run together
seed: 0 # of the sampler
