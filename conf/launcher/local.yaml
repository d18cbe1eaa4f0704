name: local # in this process; a sweep's jobs one after another
timeout: 600 # under your own torchrun, deepspeed or srun: seconds for which a rank may be frozen in training
