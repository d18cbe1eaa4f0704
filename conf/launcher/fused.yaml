defaults:
  - torchrun

name: fused # a sweep's jobs as the members of one vmapped training, as far as their differences allow
nproc: 1 # ranks on this machine, among which the members of a stack are divided
max_jobs: 512 # per stack, or fewer where ulimit -n demands it: each job holds its lock open
