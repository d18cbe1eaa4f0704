name: ipu # Graphcore's IPUs, through PopTorch; layout.replicas is their number
python: null # the interpreter that has PopTorch
simulator: false # run on PopTorch's model of an IPU, on the CPU
