defaults:
  - adam

name: lamb # Adam's update, scaled for each tensor by a trust ratio
lr: 0.005 # the share of its norm by which a tensor moves in a step
weight_decay: 0.01 # the share of the weight that is added to the update before its norm is taken
exclude_bias_and_norm: false # spare tensors of one dimension the decay and the trust ratio
eps: 1.0e-6 # what is added to the root of the mean square
bias_correction: false # correct both moments as Adam does
max_weight_norm: 10.0 # caps the weight's norm in the trust ratio; null for no cap
pin_ratio: false # step as if the ratio were 1, which is AdamW without bias correction; the ratio is still logged
