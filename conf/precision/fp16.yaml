defaults:
  - fp32

name: fp16 # torch's autocast to fp16, with loss scaling
loss_scale: auto # dynamic, a number that stays fixed, or null; auto is dynamic wherever there is fp16
initial_scale: null # where a dynamic scale starts; null is 65536
growth_interval: null # clean steps after which it doubles; null is 2000
hysteresis: null # the scale halves from this overflow on, counting since it last grew; null is 1
