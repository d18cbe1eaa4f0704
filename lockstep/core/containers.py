"""Copying and moving the tensors of a batch, which may be held by any of Python's usual containers."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `function` to everything inside mappings, sequences, dataclasses and namespaces, which keep their types."""
    if isinstance(batch, dict | UserDict):
        mapped: Any = copy.copy(batch)
        for key, value in batch.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    kind: Any = type(batch)
    if isinstance(batch, Mapping):  # whose shallow copy may share its entries with it
        return kind(map_leaves(function, dict(batch)))
    if isinstance(batch, tuple | list):
        entries = [map_leaves(function, entry) for entry in batch]
        return kind._make(entries) if hasattr(batch, "_fields") else kind(entries)
    if isinstance(batch, SimpleNamespace):
        return SimpleNamespace(**map_leaves(function, vars(batch)))
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        mapped = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(mapped, field.name, map_leaves(function, getattr(batch, field.name)))  # even if frozen
        return mapped
    return function(batch)


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    return map_leaves(lambda value: function(value) if isinstance(value, Tensor) else value, batch)


def copied(batch: Any) -> Any:
    """A copy for a model, which may change its inputs in place."""
    return map_tensors(torch.clone, batch)


def moved(batch: Any, device: torch.device) -> Any:
    """An object of the user's moves itself, as a batch of graphs does."""
    return map_leaves(lambda value: value.to(device) if hasattr(value, "to") else value, batch)


def pins_memory(device: torch.device) -> bool:
    """Whether what is bound for this device should be pinned, which a copy needs to run in the background."""
    return device.type == "cuda" and torch.accelerator.is_available()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from the host to a device that does not make the host wait."""
    if tensor.is_cpu and pins_memory(device):
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")
