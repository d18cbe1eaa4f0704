name: mps # Apple's GPU
