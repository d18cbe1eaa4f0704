"""Dropout and a model's other noise come from global generators, which are reseeded for every step and every rank."""

import torch

from lockstep.core.randomness import Purpose, integers
from lockstep.modules.spec import seed_host


class StepSeeds:
    def __init__(self, seed: int, device: torch.device, rank: int = 0) -> None:
        self.seed = seed
        self._first = int(integers(2**62, seed, Purpose.STEP, *([rank] if rank else []))[0])
        self._device = None if device.type == "cpu" else torch.get_device_module(device)

    def at(self, step: int) -> int:
        return self._first + step

    def enter(self, step: int) -> None:
        seed_host(self.at(step))
        if self._device:
            self._device.manual_seed(self.at(step))
