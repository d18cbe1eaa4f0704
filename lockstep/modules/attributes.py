"""What a model keeps outside its parameters and buffers: counters, caches, constants drawn at random."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.serialization import is_serializable, standalone
from lockstep.core.trees import tree_map

_TORCHS_OWN = {*vars(nn.Module())}


def _attributes(model: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{key}" if path else key: value
        for path, module in model.named_modules()
        for key, value in vars(module).items()
        if key not in _TORCHS_OWN
    }


def fingerprints(model: nn.Module) -> dict[str, Any]:
    """For each plain attribute, a value that compares equal for as long as its contents stay the same."""
    return {name: _fingerprint(value) for name, value in _attributes(model).items()}


def first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    return next((name for name in {**ours, **theirs} if ours.get(name, ...) != theirs.get(name, ...)), None)


def _fingerprint(value: Any) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Tensor):
        if isinstance(value, nn.Parameter) or value.grad_fn:  # a weight, or derived from one in every pass
            return None
        return value.shape, standalone({"": value})[""].reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, Mapping):
        return [(_fingerprint(key), _fingerprint(entry)) for key, entry in value.items()]
    if isinstance(value, list | tuple):
        return [_fingerprint(entry) for entry in value]
    try:
        return None if callable(value) else pickle.dumps(value)  # only compared, never loaded
    except Exception:  # whatever an object's own `__reduce__` raises
        return None


def hook_count(model: nn.Module) -> int:
    registries = [hooks for module in model.modules() for key, hooks in vars(module).items() if key.endswith("_hooks")]
    return sum(map(len, registries))


class ExtraState:
    """What a checkpoint must hold beside a model's tensors: `get_extra_state`, and attributes that have changed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial = {name: _fingerprint(value) for name, value in self._storable().items()}

    def _storable(self) -> dict[str, Any]:
        return {name: value for name, value in _attributes(self._model).items() if is_serializable(value)}

    def read(self) -> dict[str, Any]:
        """Empty for most models."""
        changed = {
            name: value for name, value in self._storable().items() if _fingerprint(value) != self._initial.get(name)
        }
        declared = {
            path: module.get_extra_state()
            for path, module in self._model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        return {"attributes": changed, "declared": declared} if changed or declared else {}


def write_extra_state(model: nn.Module, state: Mapping[str, Any], device: torch.device) -> None:
    """Give a model what `ExtraState.read` has found in it, or in a copy of it."""
    state = tree_map(lambda value: value.to(device) if isinstance(value, Tensor) else value, state)
    for name, value in state.get("attributes", {}).items():
        path, _, key = name.rpartition(".")
        vars(model.get_submodule(path))[key] = value
    for path, value in state.get("declared", {}).items():
        model.get_submodule(path).set_extra_state(value)
