# @package _global_
defaults:
  - shakespeare

data:
  name: text # your text, or its token ids
  path: null # a UTF-8, JSONL or Parquet file, a .bin or .npy of ids, or a folder of either
  field: text # the field or column with each row's text, in a JSONL or Parquet file; null reads JSON as plain text
  test_path: null # a second text, to test on
  test_fraction: null # the share that is held out at the end; null is 0.1, up to 1,048,576 tokens, without a test_path
  dtype: uint16 # the type of the ids in a .bin file without llm.c's header: uint8, uint16, uint32, int32 or int64
