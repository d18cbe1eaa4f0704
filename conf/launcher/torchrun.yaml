name: torchrun # several ranks on this machine
nproc: 2 # the number of ranks
max_restarts: 0 # how often the ranks are started again, from the last checkpoint, after one has died
timeout: 600 # seconds for which a rank may be frozen before the job ends
