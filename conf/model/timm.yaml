# @package _global_
# A model from timm's zoo.
# Further keys, added with +model.KEY=VALUE, go to timm.create_model.
defaults:
  - override /data: cifar10
  - override /optimizer: adamw

model:
  library: timm # marks the section, whose name is the zoo's
  name: resnet18 # any of timm.list_models()
  pretrained: false # start from timm's weights, with a new head
