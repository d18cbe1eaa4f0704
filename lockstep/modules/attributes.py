"""What a model keeps outside its parameters and buffers: counters, caches, constants drawn at random."""

import pickle
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.core.serialization import is_serializable, raw_bytes
from lockstep.core.torch_private import is_transformed
from lockstep.core.trees import tree_map

_TORCHS_OWN = {*vars(nn.Module())}
_CONTAINERS = {dict, OrderedDict, defaultdict, Counter, list, deque, set}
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


def _attributes(owners: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{path}.{key}" if path else key: value
        for path, owner in owners.items()
        for key, value in vars(owner).items()
        if key not in _TORCHS_OWN
    }


def _owners(model: nn.Module) -> dict[str, Any]:
    """The modules and the user's own objects in their attributes, such as a schedule, each under its first path."""
    owners: dict[str, Any] = dict(model.named_modules())
    new = owners
    while new:
        known = set(map(id, owners.values()))
        found = {name: value for name, value in _attributes(new).items() if _is_users(value.__class__)}
        paths = {id(value): name for name, value in reversed(found.items()) if id(value) not in known}
        new = {name: found[name] for name in paths.values()}
        owners |= new
    return owners


@cache
def _is_users(kind: type) -> bool:
    """Whether a class has plain attributes, and belongs to no library, whose objects may hold anything."""
    package = kind.__module__.partition(".")[0]
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_librarys = package in sys.stdlib_module_names or package == "lockstep" or "-packages" in file
    return kind is SimpleNamespace or (bool(kind.__dictoffset__) and not is_librarys and not issubclass(kind, type))


def attributes_preserved(model: nn.Module) -> ExitStack:
    """A context that ends with the attributes, the hooks and the model's own generators as they are now."""
    undo = ExitStack()
    seen = set(map(id, model.buffers()))

    def keep(value: Any) -> None:
        kind = type(value)
        if id(value) in seen:
            return
        seen.add(id(value))
        if kind in _CONTAINERS:
            undo.callback(_refill, value, value.copy())
        elif kind in _GENERATORS:
            read, write = _GENERATORS[kind]
            undo.callback(write, value, read(value))
        elif kind is Tensor and not (value.requires_grad or value.is_meta or is_transformed(value)):
            undo.callback(put_back, value, value.clone())
        elif kind is np.ndarray and value.flags.writeable:
            undo.callback(np.copyto, value, value.copy())
        if kind in _CONTAINERS or kind is tuple:
            for entry in value.values() if isinstance(value, dict) else value:
                keep(entry)

    for owner in _owners(model).values():
        keep(vars(owner))
    return undo


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def put_back(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor the values that were copied from it. One that still has them is not written to."""
    if tensor.shape != values.shape:
        tensor.data = values
    elif tensor.layout == torch.strided and not torch.equal(tensor, values):
        tensor.detach().copy_(values)


def fingerprints(model: nn.Module) -> dict[str, Any]:
    """For each plain attribute, a value that compares equal for as long as its contents stay the same."""
    modules = dict(model.named_modules())
    classes = {f"{path}.__class__".lstrip("."): type(module).__qualname__ for path, module in modules.items()}
    return classes | {name: fingerprint(value) for name, value in _attributes(modules).items()}


def first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    """The first key that only one of the two has, or whose values differ."""
    return next((name for name in {**ours, **theirs} if ours.get(name, ...) != theirs.get(name, ...)), None)


def fingerprint(value: Any) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Tensor):
        if isinstance(value, nn.Parameter) or value.grad_fn:  # a weight, or derived from one in every pass
            return "a function of the weights"
        return value.shape, raw_bytes(value).tobytes()
    if isinstance(value, Mapping):
        return [(fingerprint(key), fingerprint(entry)) for key, entry in value.items()]
    if isinstance(value, list | tuple):
        return [fingerprint(entry) for entry in value]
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
        self._first_owners = set(_owners(model))
        self._initial = {name: fingerprint(value) for name, value in self._storable().items()}
        self._first_setups = self._setups()
        self._first_trainable = {name: weight.requires_grad for name, weight in model.named_parameters()}

    def _setups(self) -> dict[str, tuple[int, set[str]]]:
        """What each module has that cannot be stored: its hooks, those of its children, and other objects."""
        return {
            path: (hook_count(module), {key for key, value in vars(module).items() if _is_object(key, value)})
            for path, module in self._model.named_modules()
        }

    def _attributes(self) -> dict[str, Any]:
        """Of the modules and objects that a new model has too."""
        return _attributes({path: each for path, each in _owners(self._model).items() if path in self._first_owners})

    def _storable(self) -> dict[str, Any]:
        return {name: value for name, value in self._attributes().items() if is_serializable(value)}

    def read(self) -> dict[str, Any]:
        """Collect that state. For most models there is none, and the dict is empty."""
        changed = {
            name: value for name, value in self._storable().items() if fingerprint(value) != self._initial.get(name)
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
            for name, value in self._attributes().items()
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
    owners = _owners(model)
    attributes = _attributes(owners)
    for name, value in state.get("generators", {}).items():  # in place, since several layers may share one
        _GENERATORS[type(attributes[name])][1](attributes[name], value)
    for name, trainable in state.get("trainable", {}).items():
        model.get_parameter(name).requires_grad_(trainable)
    state = tree_map(lambda value: value.to(device) if isinstance(value, Tensor) else value, state)
    for name, value in state.get("attributes", {}).items():
        path, _, key = name.rpartition(".")
        vars(owners[path])[key] = value
    for path, value in state.get("declared", {}).items():
        model.get_submodule(path).set_extra_state(value)
