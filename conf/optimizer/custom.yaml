# Further keys, added with +optimizer.KEY=VALUE, go to the constructor.
name: custom
_target_: null # a torch.optim.Optimizer, such as torch.optim.RMSprop or my_module.Lion
file: null # the path of its module, where the module's name collides with one of ours
lr: 0.001 # the peak learning rate
