# Further keys, added with +precision.KEY=VALUE, go to the function.
defaults:
  - fp16
name: custom # a number format of your own
_target_: null # a function that returns a lockstep.precision.Recipe
file: null # the path of its module, where its name does not find it
around: auto # the precision of all but the matmuls, as for fp8_current
include: null # patterns for the layers to convert, as for fp8_current
exclude: [] # patterns for those to leave alone
convolutions: auto # whether to convert convolutions too, as for fp8_current
attention: false # true quantises attention's own matmuls too
accumulator: fp32 # how the products of FP8 are added, as for fp8_current
grouped_kernel: false # true sends row-wise FP8 experts through an H100's grouped matmul
linear_only: false # true converts only calls of a plain nn.Linear
named_only: false # true leaves out a matrix that its own module's forward does not name beside a matmul
rules: [] # each {layers, precision, passes, from_step} gives some matmuls a built-in precision
