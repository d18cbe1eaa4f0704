# @package _global_
data:
  name: shakespeare # Tiny Shakespeare, whose last tenth is the test split
  context: 64 # tokens in a sample
  tokenizer: auto # characters, or a Hugging Face tokenizer's name or folder; auto is model=hf's own, else characters
  train_tokens: null # train on only this many tokens an epoch, in windows from all over the text; null is all
  preparation: auto # legacy reads, prepares and splits the data as runs of formats 1 and 2 did; auto is that only for them
train:
  epochs: 1
  batch_size: 24
  clip_norm: 1.0
  log_every: 10
