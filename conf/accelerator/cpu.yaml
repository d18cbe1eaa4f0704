name: cpu # the CPU, even if there is a GPU
