name: auto # a CUDA device if there is one, else the CPU
