# Further keys, added with +optimizer.KEY=VALUE, go to the constructor.
name: custom # any torch optimizer
_target_: null # a torch.optim.Optimizer, such as torch.optim.RMSprop, or a function that makes one
file: null # the path of its module, where its name does not find it
lr: 0.001 # the peak learning rate of the groups that have none of their own
