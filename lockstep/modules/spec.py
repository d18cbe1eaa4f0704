"""How to build a model, in plain values that another interpreter can follow too.

Workers import this under Python 3.8 and torch 2.0.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from lockstep.core.errors import UserError

COPIES: dict[str, str] = {}  # of a user's files, to be read in their place: a queued job runs what was submitted


@dataclass(frozen=True)
class ModelSpec:
    target: str  # module.Class
    arguments: dict[str, Any]
    file: str | None = None  # of the module, if its name does not find it

    def create(self, seed: int) -> nn.Module:
        """A new model on the CPU, as `torch.manual_seed` and the constructor would give it."""
        module, _, name = self.target.rpartition(".")
        constructor = getattr(locate(module, self.file), name)
        torch.default_generator.manual_seed(seed)
        if not isinstance(model := constructor(**self.arguments), nn.Module):
            raise UserError(f"{self.target} gave a {type(model).__name__}. It must give a torch.nn.Module.")
        return model


def locate(module: str, file: str | None) -> ModuleType:
    if file is None:
        return importlib.import_module(module)
    path = Path(COPIES.get(file, file)).resolve()
    name = f"_lockstep_custom_{path.stem}"
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader  # noqa: PT018
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
