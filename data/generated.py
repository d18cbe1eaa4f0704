"""Inputs from a short description of each argument, after Graphcore's test helper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lockstep.core.errors import UserError

_DTYPES = {"feature": "float32", "token": "int64", "length": "int64", "mask": "bool"}


@dataclass(frozen=True)
class Input:
    """One argument of a model.

    Args:
        kind: `feature` is normal floats, `token` integers below `limit`, and `length` integers from 1 to `limit`.
            A `mask` is set, along its last axis, at the positions before the sample's length.
        shape: Of one sample.
        dtype: The name of a torch dtype. By default that of the kind: float32, int64 or bool.
    """

    kind: Literal["feature", "token", "length", "mask"]
    shape: Sequence[int] = ()
    dtype: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in _DTYPES:
            raise UserError(f"An input's kind is one of {', '.join(_DTYPES)}, not {self.kind!r}.")
        if (self.kind in ("token", "length")) != bool(self.limit):
            raise UserError(f"A token or a length needs a limit, and nothing else takes one. Correct {self}.")
        if self.kind == "mask" and not self.shape:
            raise UserError("A mask needs a shape, whose last axis is the longest length.")
        object.__setattr__(self, "dtype", self.dtype or _DTYPES[self.kind])


def generate(inputs: Sequence[Input], samples: int, seed: int = 0) -> tuple[Tensor, ...]:
    """A batch. Each mask follows the last length before it or, if there is none, the first after it."""
    generator = torch.Generator().manual_seed(seed)

    def draw(each: Input) -> Tensor:
        if each.kind == "feature":
            return torch.randn(samples, *each.shape, generator=generator)
        if each.kind == "mask":  # lengths of its own, in case no argument has any
            return 1 + torch.randint(each.shape[-1], (samples,), generator=generator)
        return torch.randint(each.limit or 0, (samples, *each.shape), generator=generator) + (each.kind == "length")

    drawn = [draw(each) for each in inputs]
    lengths = [index for index, each in enumerate(inputs) if each.kind == "length"]
    for index, each in enumerate(inputs):
        if each.kind == "mask":
            source = max((other for other in lengths if other < index), default=min(lengths, default=index))
            limits = drawn[source].reshape(samples, -1)[:, :1].reshape(samples, *[1] * len(each.shape))
            drawn[index] = (torch.arange(each.shape[-1]) < limits).expand(samples, *each.shape)
    return tuple(values.to(getattr(torch, str(each.dtype))) for values, each in zip(drawn, inputs, strict=True))
