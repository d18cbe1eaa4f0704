name: auto # DeepSpeed under launcher=deepspeed, for one model; else DDP wherever there are several ranks
zero_stage: null # DeepSpeed's ZeRO stage, from 0 to 3; null is 2
config: null # a DeepSpeed JSON file of your own, merged into the generated one
reduce_micro_batches: true # false lets FSDP2 send gradients once a step, and hold them whole until then
