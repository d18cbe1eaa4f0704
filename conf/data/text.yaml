# @package _global_
defaults:
  - shakespeare

data:
  name: text # your text, or its token ids
  path: null # a UTF-8 file, a .bin or .npy of ids, or a folder of either
  test_path: null # a second text, to test on
  test_fraction: null # the share that is held out at the end; null is 0.1, up to 1,048,576 tokens, without a test_path
  dtype: uint16 # of the ids in a .bin file: uint8, uint16, uint32, int32 or int64
