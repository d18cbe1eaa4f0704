"""vmap over the members of a stack, or over the replicas of a layout."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lockstep.core.errors import UserError


def over_members(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    def mapped(*args: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):  # vmap would run fused attention member by member
            return torch.vmap(function, randomness="different", **options)(*args)

    return mapped


@contextmanager
def vmap_errors() -> Iterator[None]:
    """Tells a model that works alone, and fails in here, as the user's to fix."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise UserError(
            f"vmap cannot take this model{_place(error)}\n  {str(error).splitlines()[0]}\nRewrite that operation, or "
            "train one model at a time: ensemble.size=1 launcher=local layout.replicas=1."
        ) from error


def _place(error: Exception) -> str:
    """The innermost line of the model's own code on the way to an error."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(library) for library in libraries):
            return f", at {frame.filename}:{frame.lineno}: {frame.line}"
    return ":"
