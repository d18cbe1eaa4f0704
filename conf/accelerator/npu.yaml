name: npu # Huawei's Ascend, through torch_npu
index: 0 # which of the visible devices; further ranks on a node take the next ones
