"""Noticing a change in what a model or a loss reads: a compiled step reads Python values once, for all members."""

import dis
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.precision.interception import LAYERS, PRODUCTS

SCALARS = (int, float, complex, str, bytes, type(None), np.generic)
_DEPTH = 6  # references, from the loss to a value


def snapshot(value: Any, depth: int = _DEPTH) -> Any:
    """Compares equal for as long as `value` stays the same, with all that it holds or, if it is a function, names."""
    if isinstance(value, (*SCALARS, itertools.count)):
        return type(value), repr(value)
    if isinstance(value, Tensor):
        return _Identity(value), value.is_inference() or value._version
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, Iterator):  # its position cannot be read, so it counts as changed
        return object()
    if not depth or isinstance(value, type | ModuleType):
        return _Identity(value)
    return type(value), [snapshot(each, depth - 1) for each in _references(value)]


def model_snapshot(model: nn.Module) -> list[Any]:
    """Of the modules, their hooks and their classes, with the variables that their code names."""
    modules = list(model.modules())
    classes = dict.fromkeys(base for module in modules for base in type(module).__mro__[:-1])
    values = []
    for module in modules:  # a converted one's `forward` and layers lead to the context, which every pass loads anew
        values += [value for key, value in vars(module).items() if key not in ("forward", LAYERS, PRODUCTS, "_modules")]
    for base in classes:
        if not base.__module__.startswith("torch.nn."):
            values += vars(base).values()
    return [snapshot(value) for value in values if not (isinstance(value, dict) and not value)]


def has_moved_on(before: Any, after: Any) -> bool:
    """Whether a number or a tensor differs between two snapshots. A log that has only grown has not moved on."""
    match before, after:
        case (_Identity() as old, version), (_Identity() as new, new_version):
            return version != new_version if old == new else not _same_values(old.value, new.value)
        case (_, list() as old_entries), (_, list() as new_entries):
            return any(map(has_moved_on, old_entries, new_entries))
    return isinstance(before, tuple) and before != after


def _same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, equal_nan=True)


def _references(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [each for item in value.items() for each in item]
    if isinstance(value, tuple | list | deque | set | frozenset):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return _named_by(value)
    attributes = [*getattr(value, "__dict__", {}).values()]
    attributes += [getattr(value, slot, None) for slot in getattr(value, "__slots__", ())]
    methods = [vars(type(value)).get(name) for name in ("__call__", "forward")]
    return methods + [each for each in vars(type(value)).values() if isinstance(each, int | float)] + attributes


def _named_by(function: FunctionType) -> list[Any]:
    if (function.__module__ or "").partition(".")[0] == "torch":
        return [function.__qualname__]
    values = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not set
            values.append(cell.cell_contents)
    namespaces = [vars(value) for value in values if isinstance(value, type | ModuleType)]
    attributes = [space[name] for space in namespaces for name in function.__code__.co_names if name in space]
    variables = [value for value in attributes if not callable(value)]  # such as `settings.weight`
    return [*values, *variables, function.__defaults__, function.__kwdefaults__]


@cache
def _global_names(code: CodeType) -> list[str]:
    own = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    return own + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner)]


class _Identity:
    """Keeps its object alive, since another could otherwise get the same `id`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
