defaults:
  - fp8_current

name: fp8 # one scale a tensor, from earlier steps: TransformerEngine's delayed scaling
margin: 0 # divides each scale by 2 ** margin
history: 1024 # steps whose amax is remembered
amax: max # max or most_recent: which remembered amax sets the scale
