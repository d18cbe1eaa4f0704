name: cuda # an NVIDIA GPU
index: 0 # which of the visible devices; further ranks on a node take the next ones
tf32: false # let fp32 matmuls and convolutions round their operands to TF32's 10 bits, for speed
python: null # the interpreter that has MS-AMP, for precision.backend=msamp
