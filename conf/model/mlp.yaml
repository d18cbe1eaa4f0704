name: mlp
hidden: [32] # the width of each hidden layer
activation: relu # relu, gelu, gelu_tanh, silu or tanh
batch_norm: false # after each hidden layer's matmul
dropout: 0.0 # after each activation
