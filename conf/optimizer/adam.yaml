name: adam
lr: 0.002 # the peak learning rate
weight_decay: 0.0 # L2 penalty, added to the gradient
exclude_bias_and_norm: false # spare tensors of one dimension the decay
beta1: 0.9 # decay of the gradient's mean
beta2: 0.999 # decay of its mean square
eps: 1.0e-8 # added to the root of that
backend: native # native, or apex for its Adam, AdamW and LAMB
