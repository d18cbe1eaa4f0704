defaults:
  - fp16

name: fp8_current # one scale a tensor, from the tensor itself
format: hybrid # hybrid (E4M3 forward, E5M2 gradients), e4m3 or, in four bits, e2m1
around: auto # fp32, bf16, bf16_o2, fp16 or fp16_o2 for all but the matmuls; auto is bf16 on CUDA, else fp32
include: null # patterns for the layers to convert; null is all but routers, adapters, the ViT's ends, or a small head of gpt or hf
exclude: [] # patterns for those to leave alone
convolutions: auto # true, false or auto, which converts them unless they hold a small share of the FLOPs
attention: false # true quantises the two matmuls of scaled_dot_product_attention too, which are always emulated
accumulator: fp32 # h100, h100_fast or ada emulates, on any device, how that GPU adds the products of FP8
grouped_kernel: false # true sends experts in fp8_rowwise through an H100's grouped matmul
linear_only: false # true converts only calls of a plain nn.Linear, as the runs of format 1 go on doing
named_only: false # true leaves out a matrix that its own module's forward does not name beside a matmul, as the runs of format 2 do
rules: [] # each {layers, precision, passes, from_step} gives some matmuls another precision; the last match wins
stochastic_rounding: false # true rounds the gradients stochastically; four bits turn it on
