# @package _global_
# A causal language model or, where each text has a label, a sequence classifier.
# Further keys, added with +model.KEY=VALUE, change its config.
defaults:
  - override /data: shakespeare
  - override /optimizer: adamw

model:
  library: transformers # marks the section, whose name is the hub's
  name: distilbert/distilgpt2 # a name on the Hugging Face hub, or a folder that save_pretrained wrote
  pretrained: true # false takes only its config, and starts from random weights
  max_length: 128 # tokens to which a classifier's texts are cut or padded
  aux_loss: auto # false leaves out the routers' loss, which auto adds where transformers does
