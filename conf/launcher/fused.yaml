defaults:
  - torchrun

name: fused # a sweep's jobs together, as far as their differences allow: as a vmapped stack or in turn, on all cores
nproc: auto # on a CPU, auto gives each core a process where that pays; 1 is this process; more are ranks that divide each stack
stack: auto # true vmaps the members wherever vmap can, false lets them take turns, and auto goes by their size
max_jobs: 512 # per stack, or fewer where ulimit -n or the memory demands it
