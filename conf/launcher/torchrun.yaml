name: torchrun # several ranks on this machine
nproc: 2 # ranks
max_restarts: 0 # how often the ranks are started again, from the last checkpoint, after one has died
