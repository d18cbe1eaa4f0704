"""Dropout and stochastic rounding draw from torch's generator, which is reseeded for every step."""

import torch

from lockstep.randomness import Purpose, integers


class StepSeeds:
    def __init__(self, seed: int, device: torch.device) -> None:
        self._first = int(integers(2**62, seed, Purpose.STEP)[0])
        self._generator = torch.default_generator
        if device.type == "cuda":
            torch.cuda.init()
            self._generator = torch.cuda.default_generators[device.index or 0]

    def enter(self, step: int) -> None:
        self._generator.manual_seed(self._first + step)
