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
    """A description of one argument of a model, from which `generate` makes random values.

    Args:
        kind: `feature` is normal floats, `token` integers below `limit`, and `length` integers from 1 to `limit`.
            A `mask` is set, along its last axis, at the positions before the sample's length.
        shape: The shape of one sample, without the batch axis.
        dtype: The name of a torch dtype. By default that of the kind: float32, int64 or bool.
        limit: The size of the vocabulary for a `token`, or the longest `length`. No other kind takes it.

    Example:
        >>> ids = Input("token", shape=[16], limit=1000)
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
    """Make a random batch for a model, such as `compare` takes, from a description of each of its arguments.

    A mask follows the last length before it in `inputs` or, if there is none, the first after it.

    Args:
        inputs: An `Input` for each argument.
        samples: The size of the batch.
        seed: The same seed gives the same batch. torch's global generator is left alone.

    Returns:
        A tensor for each argument, with the samples along its first axis.

    Example:
        >>> described = [Input("token", [16], limit=1000), Input("length", limit=16), Input("mask", [16])]
        >>> ids, lengths, mask = generate(described, samples=4)
        >>> ids.shape, torch.equal(mask.sum(1), lengths)
        (torch.Size([4, 16]), True)
    """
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
