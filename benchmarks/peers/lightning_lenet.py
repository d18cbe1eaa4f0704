"""The usual LeNet script under Lightning's Trainer, with everything that it can do without switched off."""

import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peers import lenet


class _Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = lenet.model()
        self.times: list[float] = []

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        self.times.append(time.perf_counter())
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return lenet.Lamb(self.parameters())


def timer(loader: Any, steps: int) -> Callable[[], float]:
    """Seconds per step, without the Trainer's start and its first step."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    def measure() -> float:
        module = _Module()
        lightning.Trainer(accelerator="cpu", max_steps=steps + 2, barebones=True).fit(module, loader)
        return (module.times[-1] - module.times[1]) / steps

    return measure
