name: local # the job runs in this process, and a sweep's jobs one after another
timeout: 600 # seconds for which a rank may be frozen in training, under your own torchrun, deepspeed or srun
