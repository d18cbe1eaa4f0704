"""The default ensemble's 16 models, one after another. It neither scores nor saves."""

import torch

from benchmarks.peers.spirals import stepper

torch.set_num_threads(1)  # a second thread only slows a model this small
for seed in range(16):
    step = stepper(seed, 0.2)
    for _ in range(2000):
        step()
