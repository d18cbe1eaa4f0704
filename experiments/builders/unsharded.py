"""The run that a sharded matmul must equal."""

import logging
from typing import Any

import torch
from torch import Tensor

from lockstep.experiments.builders.training import build
from lockstep.experiments.config.validation import validate
from lockstep.experiments.schema import Config

_PLAIN: dict[str, Any] = {
    "precision": {"name": "fp32", "backend": "auto", "level": None},
    "accelerator": {"name": "cpu"},
    "launcher": {"name": "local", "timeout": 600},
}
_NO_LAYOUT = {"replicas": 1, "inputs": {"kind": "none"}, "weights": [], "iterations": 1}
_NO_LAYOUT |= {"reduction": "mean", "outputs": "final", "read_back": "group"}


def distance_from_unsharded(config: Config, steps: int, weights: dict[str, Tensor]) -> dict[str, Any]:
    """Train `model=gemm` again, whole, in fp32 on the CPU, and give the largest difference in W as `max_error`."""
    values: dict[str, Any] = config.plain() | _PLAIN
    values["layout"] |= _NO_LAYOUT
    values["train"] |= {"compile": False}
    values["schedule"]["warmup_steps"] *= config.layout.iterations
    logging.disable(logging.INFO)
    try:
        whole = build([validate(values)])
    finally:
        logging.disable(logging.NOTSET)
    for step in range(1, steps * config.layout.iterations + 1):
        whole.engine.step(whole.loader.batch(step), step)
    expected = whole.engine.weights()["W"][0]
    shards = weights["W"][0].cpu()
    return {"max_error": (torch.cat(list(shards.reshape(-1, *shards.shape[-2:])), 1) - expected).abs().max().item()}
