name: mlp # a multi-layer perceptron
hidden: [32] # the width of each hidden layer
activation: relu # relu, gelu, gelu_tanh, silu or tanh
batch_norm: false # true puts BatchNorm after each hidden layer's matmul
dropout: 0.0 # the dropout rate after each activation
