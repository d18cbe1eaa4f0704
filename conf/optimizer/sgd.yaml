name: sgd # stochastic gradient descent
lr: 0.02 # the peak learning rate
weight_decay: 0.0 # L2 penalty, added to the gradient
exclude_bias_and_norm: false # spare tensors of one dimension the decay
momentum: 0.9 # the momentum factor; 0 is plain SGD
nesterov: false # Nesterov's form of momentum
backend: native # native, or apex for its Adam, AdamW and LAMB
