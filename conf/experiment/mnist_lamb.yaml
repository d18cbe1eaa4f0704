# @package _global_
# LeNet on MNIST with LAMB, in apex's O2. After Huawei's example for the Ascend NPU.
defaults:
  - override /model: lenet
  - override /precision: fp16_o2

train:
  min_accuracy: 0.97
