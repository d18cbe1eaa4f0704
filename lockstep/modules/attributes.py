"""What a model keeps outside its parameters and buffers: counters, caches, constants drawn at random."""

import pickle
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.core.serialization import is_serializable, standalone
from lockstep.core.trees import tree_map

_TORCHS_OWN = {*vars(nn.Module())}
# How to read and to write the state of a model's own random number generator.
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda own: own.bit_generator.state,
        lambda own, state: setattr(own.bit_generator, "state", state),
    ),
}


def _attributes(model: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{key}" if path else key: value
        for path, module in model.named_modules()
        for key, value in vars(module).items()
        if key not in _TORCHS_OWN
    }


def fingerprints(model: nn.Module) -> dict[str, Any]:
    """For each plain attribute, a value that compares equal for as long as its contents stay the same."""
    classes = {f"{path}.__class__".lstrip("."): type(module).__qualname__ for path, module in model.named_modules()}
    return classes | {name: _fingerprint(value) for name, value in _attributes(model).items()}


def first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    """The first key that only one of the two has, or whose values differ."""
    return next((name for name in {**ours, **theirs} if ours.get(name, ...) != theirs.get(name, ...)), None)


def _fingerprint(value: Any) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Tensor):
        if isinstance(value, nn.Parameter) or value.grad_fn:  # a weight, or derived from one in every pass
            return "a function of the weights"
        return value.shape, standalone({"": value})[""].reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, Mapping):
        return [(_fingerprint(key), _fingerprint(entry)) for key, entry in value.items()]
    if isinstance(value, list | tuple):
        return [_fingerprint(entry) for entry in value]
    if callable(value):
        return getattr(value, "__qualname__", None)
    try:
        return pickle.dumps(value)  # only compared, never loaded
    except Exception:  # whatever an object's own `__reduce__` raises
        return None


def hook_count(model: nn.Module) -> int:
    registries = [hooks for module in model.modules() for key, hooks in vars(module).items() if key.endswith("_hooks")]
    return sum(map(len, registries))


def _is_object(key: str, value: Any) -> bool:
    return key not in _TORCHS_OWN and not is_serializable(value)


class ExtraState:
    """What a checkpoint holds beside a model's tensors: `get_extra_state`, generators, and what training changed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial = {name: _fingerprint(value) for name, value in self._storable().items()}
        self._first_setups = self._setups()
        self._first_trainable = {name: weight.requires_grad for name, weight in model.named_parameters()}

    def _setups(self) -> dict[str, tuple[int, set[str]]]:
        """What each module has that cannot be stored: its hooks, those of its children, and other objects."""
        return {
            path: (hook_count(module), {key for key, value in vars(module).items() if _is_object(key, value)})
            for path, module in self._model.named_modules()
        }

    def _storable(self) -> dict[str, Any]:
        return {name: value for name, value in _attributes(self._model).items() if is_serializable(value)}

    def read(self) -> dict[str, Any]:
        """Collect that state. For most models there is none, and the dict is empty."""
        changed = {
            name: value for name, value in self._storable().items() if _fingerprint(value) != self._initial.get(name)
        }
        # A module that has set something up in its first pass must do so again, so its flags for that are left out.
        setups = self._setups() if any(value is True for value in changed.values()) else {}
        set_up = {path for path, setup in setups.items() if setup != self._first_setups.get(path)}
        changed = {n: value for n, value in changed.items() if value is not True or n.rpartition(".")[0] not in set_up}
        declared = {
            path: module.get_extra_state()
            for path, module in self._model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        generators = {
            name: read(value)
            for name, value in _attributes(self._model).items()
            for kind, (read, _) in _GENERATORS.items()
            if type(value) is kind
        }
        trainable = {
            name: weight.requires_grad
            for name, weight in self._model.named_parameters()
            if weight.requires_grad != self._first_trainable.get(name)
        }
        state = {"attributes": changed, "trainable": trainable, "declared": declared, "generators": generators}
        return state if any(state.values()) else {}


def write_extra_state(model: nn.Module, state: Mapping[str, Any], device: torch.device) -> None:
    """Give a model what `ExtraState.read` has found in it, or in a copy of it."""
    attributes = _attributes(model)
    for name, value in state.get("generators", {}).items():  # in place, since several layers may share one
        _GENERATORS[type(attributes[name])][1](attributes[name], value)
    for name, trainable in state.get("trainable", {}).items():
        model.get_parameter(name).requires_grad_(trainable)
    state = tree_map(lambda value: value.to(device) if isinstance(value, Tensor) else value, state)
    for name, value in state.get("attributes", {}).items():
        path, _, key = name.rpartition(".")
        vars(model.get_submodule(path))[key] = value
    for path, value in state.get("declared", {}).items():
        model.get_submodule(path).set_extra_state(value)
