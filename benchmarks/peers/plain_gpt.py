"""The GPT in a plain loop under bf16 autocast, with or without torchao's FP8."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from lockstep.models.gpt import GPT

RATE = 1e-5


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    depth: int
    heads: int
    batch: int
    context: int


def stepper(sizes: Sizes, device: torch.device, torchao: bool, compile: bool) -> Callable[[], None]:
    """It gets a fused optimizer, a loss that is compiled with the model, and one batch that needs no loading."""
    with device:
        model = GPT(sizes.vocabulary, sizes.width, sizes.depth, sizes.heads)
        ids, targets = torch.randint(sizes.vocabulary, (2, sizes.batch, sizes.context))
    if torchao:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model.blocks, config=Float8LinearConfig(emulate=device.type == "cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def loss() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())

    forward = torch.compile(loss) if compile else loss

    def step() -> None:
        optimizer.zero_grad()
        forward().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return step
