"""How to build a model, in plain values that another interpreter can follow too.

Workers import this under Python 3.8 and torch 2.0.
"""

from __future__ import annotations

import importlib
import importlib.util
import pickle
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep.core.errors import UserError

COPIES: dict[str, str] = {}  # of a user's files, to be read in their place: a queued job runs what was submitted


@dataclass(frozen=True)
class ModelSpec:
    """A constructor by name, with its arguments. Calling this builds the model."""

    target: str  # module.Class
    arguments: dict[str, Any]
    file: str | None = None  # of the module, if its name does not find it
    fp32_weights: bool = True  # whether what the constructor leaves in 16 bits is widened

    def __call__(self) -> nn.Module:
        module, _, name = self.target.rpartition(".")
        model = getattr(locate(module, self.file), name)(**self.arguments)
        if not isinstance(model, nn.Module):
            raise UserError(f"{self.target} gave a {type(model).__name__}. It must give a torch.nn.Module.")
        return widened(model) if self.fp32_weights else model


def is_16_bit(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def widened(model: nn.Module) -> nn.Module:
    """Give a model fp32 in place of 16 bits, in which `from_pretrained` may leave it and small updates round away."""
    if any(map(is_16_bit, (*model.parameters(), *model.buffers()))):
        model._apply(lambda tensor: tensor.float() if is_16_bit(tensor) else tensor)  # `float()` would narrow float64
    return model


def seed_host(seed: int) -> None:
    """Seed the three generators that a model may draw from on the host: torch's, Python's and NumPy's."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def host_generators() -> dict[str, object]:
    """Their states by name, to compare."""
    numpy_state = pickle.dumps(np.random.get_state())
    return {"torch": torch.get_rng_state().tolist(), "Python": random.getstate(), "NumPy": numpy_state}


def locate(module: str, file: str | None) -> ModuleType:
    """Import a module by its name or from its file, which can then import its neighbours too."""
    if file is None:
        return importlib.import_module(module)
    original = Path(file).resolve()
    packages = module.split(".")[:-1]
    if not packages or list(original.parent.parts[-len(packages) :]) != packages:
        packages = []
    root = str(original.parents[len(packages)])
    if root not in sys.path:
        sys.path.append(root)
    path = Path(COPIES.get(file, file)).resolve()
    name = ".".join([*packages, f"_lockstep_custom_{path.stem}"])
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader  # noqa: PT018
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
