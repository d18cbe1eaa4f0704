defaults:
  - fp8_current

name: quartet2 # Quartet II: NVFP4 with four-over-six forward, and randomly rotated, unbiased MS-EDEN backward
format: e2m1 # its only format
stochastic_rounding: false # it rounds the scales stochastically, and not the values
