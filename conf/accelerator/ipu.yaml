name: ipu # Graphcore's, through PopTorch; layout.replicas is the number of IPUs
python: null # the interpreter that has PopTorch
simulator: false # run on PopTorch's model of an IPU, on the CPU
