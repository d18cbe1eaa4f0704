name: adam # the Adam of torch.optim
lr: 0.002 # the peak learning rate
weight_decay: 0.0 # L2 penalty, added to the gradient
exclude_bias_and_norm: false # spare tensors of one dimension the decay
beta1: 0.9 # decay of the gradient's mean
beta2: 0.999 # decay of the gradient's mean square
eps: 1.0e-8 # what is added to the root of the mean square
backend: native # native, or apex for its Adam, AdamW and LAMB
