name: fused # a sweep's jobs as the members of one vmapped training, as far as their differences allow
max_jobs: 512 # per stack; each job holds one file open, its lock
