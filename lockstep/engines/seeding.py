"""Dropout and stochastic rounding draw from torch's generator, which is reseeded for every step and every rank."""

import torch

from lockstep.core.randomness import Purpose, integers


class StepSeeds:
    def __init__(self, seed: int, device: torch.device, rank: int = 0) -> None:
        self._first = int(integers(2**62, seed, Purpose.STEP, *([rank] if rank else []))[0])
        on_cpu = device.type == "cpu"
        self._reseed = torch.default_generator.manual_seed if on_cpu else torch.get_device_module(device).manual_seed

    def enter(self, step: int) -> None:
        self._reseed(self._first + step)
