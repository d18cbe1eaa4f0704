"""Letting two models draw the same random numbers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode

from lockstep.core.errors import UserError, some
from lockstep.core.torch_private import replacing_cpu_kernels

# Dropout, `rand`, `randn`, their `_like` forms and `torch.distributions` all come down to these.
_FILLS = ("bernoulli_.float", "normal_", "uniform_", "exponential_")


def drawing_alike() -> AbstractContextManager[None]:
    """Within this, what a CPU draws depends neither on a tensor's type nor on its layout in memory."""
    return replacing_cpu_kernels(dict.fromkeys(_FILLS, _in_fp32))


@contextmanager
def compiling_eager_draws() -> Iterator[None]:
    """Inductor has random numbers of its own. A function mode is among a graph's guards, so it compiles anew."""
    from torch._inductor import config

    with config.patch(fallback_random=True), BaseTorchFunctionMode():
        yield


def _in_fp32(kernel: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    dtype = tensor.dtype if tensor.is_complex() else torch.float32
    return tensor.copy_(kernel(torch.empty(tensor.shape, dtype=dtype, device="cpu"), *args, **kwargs))


def about_silenced(names: Sequence[str]) -> list[str]:
    if not names:
        return []
    return [f"These draw random numbers, and stay out of training mode on both sides: {_listed(names)}."]


def cannot_share(names: Sequence[str], fix: str) -> UserError:
    return UserError(f"The two sides cannot share the noise that is drawn in {_listed(names)} in any mode. {fix}")


def _listed(names: Sequence[str]) -> str:
    return some(name or "the model's own forward" for name in names)
