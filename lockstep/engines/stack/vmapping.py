"""vmap over the members of a stack, or over the replicas of a layout."""

import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

InDims = tuple[int | None, ...]  # inside a vmap rule: where each argument has its member axis, if it has one


class CannotVmap(Exception):
    """The members must take turns. The message says why."""


def over_members(function: Callable[..., Any], randomness: str = "different", **options: Any) -> Callable[..., Any]:
    def mapped(*args: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):  # vmap would run fused attention member by member
            return torch.vmap(function, randomness=randomness, **options)(*args)

    return mapped


class Kernel(torch.autograd.Function):
    """An operation with a vmap rule of its own. Its backward pass is vmapped too, and so is another such one."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass


def members_first(members: int, in_dims: InDims, *arguments: Any) -> list[Any]:
    """The arguments, with the member axis in front of each tensor."""

    def moved(argument: Any, axis: int | None) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        return argument.expand(members, *argument.shape) if axis is None else argument.movedim(axis, 0)

    return list(map(moved, arguments, in_dims))


def explain_vmap_error(error: Exception) -> str:
    """Say in a few words why vmap failed, and at which line of the model's own code."""
    cause = str(error).strip().partition("\n")[0].removeprefix("vmap: ").partition(". ")[0].rstrip(".")
    if "data-dependent" in str(error) or ".item()" in str(error):
        cause = "it reads a tensor's value"
    elif missing := re.search(r"aten::\w+", cause):
        cause = f"it has no rule for {missing[0]}"
    elif "saved tensor hooks" in str(error):
        cause = "it cannot recompute activations"
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(library) for library in libraries):
            return f"vmap fails at {Path(frame.filename).name}:{frame.lineno}, `{frame.line}` ({cause})"
    return f"vmap fails ({cause})"
