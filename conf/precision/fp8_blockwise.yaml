defaults:
  - fp8_current

name: fp8_blockwise # DeepSeek-V3's: a scale for every 128 values, and for every 128x128 tile of a weight
format: e4m3 # the format of all operands, gradients included
scale_rule: power_of_two # power_of_two is TransformerEngine's rule; exact keeps fp32 scales, as torchao does
