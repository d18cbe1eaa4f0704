defaults:
  - torchrun

name: fused # a sweep's jobs together, as far as their differences allow: as a vmapped stack or in turn, on all cores
nproc: auto # the number of processes: auto gives each CPU core one where that pays; 1 is this process; more are ranks that divide each stack
stack: auto # true vmaps the members wherever vmap can, false lets them take turns, and auto goes by their size
max_jobs: 512 # the most jobs in a stack, or fewer where ulimit -n or the memory demands it
