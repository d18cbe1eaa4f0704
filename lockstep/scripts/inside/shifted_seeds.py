"""Moves the seeds that a script gives the global generators, so that a job's seed counts even if the script fixes one.

A generator of the script's own, such as one that splits its data, is left as it is.
"""

import functools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any

_STRIDE = 0x61C88647  # odd, and so large that no job's seeds meet another's `seed + rank`
_TORCH = ("torch", "torch.random", "torch.cuda", "torch.cuda.random", "torch.mps", "torch.xpu")
_seeding = threading.local()


def shift_seeds(module: Any, job_seed: int) -> None:
    """`module` is `random`, `numpy.random` or `torch`. The job of seed 0 is the script as it stands."""
    is_torch = module.__name__ == "torch"
    for owner in [sys.modules[name] for name in _TORCH if name in sys.modules] if is_torch else [module]:
        for name in ("manual_seed", "manual_seed_all") if is_torch else ("seed",):
            if job_seed and hasattr(owner, name):
                setattr(owner, name, _shifted(getattr(owner, name), job_seed * _STRIDE))


def _shifted(set_seed: Callable[..., Any], shift: int) -> Callable[..., Any]:
    def moved(seed: Any) -> Any:
        return (operator.index(seed) + shift) % 2**32 if hasattr(seed, "__index__") and not _is_many(seed) else seed

    @functools.wraps(set_seed)
    def set_shifted_seed(*args: Any, **kwargs: Any) -> Any:
        if getattr(_seeding, "under_way", False):  # torch.manual_seed passes its seed on to each device
            return set_seed(*args, **kwargs)
        _seeding.under_way = True
        try:
            named = {key: moved(value) if key in ("seed", "a") else value for key, value in kwargs.items()}
            return set_seed(*map(moved, args[:1]), *args[1:], **named)
        finally:
            _seeding.under_way = False

    return set_shifted_seed


def _is_many(seed: Any) -> bool:
    return getattr(seed, "ndim", 0) > 0
