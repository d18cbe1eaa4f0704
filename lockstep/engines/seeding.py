"""Dropout and a model's other noise come from global generators, which are reseeded for every step and every rank."""

import torch

from lockstep.core.randomness import Purpose, integers
from lockstep.modules.spec import seed_host


class StepSeeds:
    def __init__(self, seed: int, device: torch.device, rank: int = 0) -> None:
        self.seed = seed
        self._first = int(integers(2**62, seed, Purpose.STEP, *([rank] if rank else []))[0])
        self._device = device

    def at(self, step: int) -> int:
        return self._first + step

    def enter(self, step: int) -> None:
        seed_all(self.at(step), self._device)


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
