"""The data sets that need no download, and inputs from a description of each argument, after Graphcore's helper."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.trees import select
from lockstep.data.dataset import DataSet, Numeric, Split, hold_out

_DTYPES = {"feature": "float32", "token": "int64", "length": "int64", "mask": "bool"}


def spirals(seed: int, size: int, test_size: int, rotations: float, noise: float) -> DataSet:
    """Two interleaved spirals. The points are ordered by radius, so the test set is a fresh draw and not a tail."""
    generator = torch.Generator().manual_seed(seed)

    def draw(count: int) -> Split:
        radius = torch.linspace(0, 1, count).sqrt()
        angle = 2 * math.pi * rotations * radius
        labels = torch.randint(2, (count,), generator=generator)
        points = ((2 * labels - 1) * radius)[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        return Split(points + noise * torch.randn(count, 2, generator=generator), labels)

    return DataSet(draw(size), draw(test_size), classes=("0", "1"), columns=(Numeric("x"), Numeric("y")))


def digits(seed: int) -> DataSet:
    """The 1,797 8x8 digits that ship with scikit-learn (Alpaydin and Kaynak, UCI), a fifth of them to test on."""
    # Importing scikit-learn to have it read this file would take over a second.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = torch.from_numpy(np.loadtxt(str(file), np.uint8, delimiter=","))
    everything = Split(rows[:, :-1].reshape(-1, 1, 8, 8), rows[:, -1].long())
    return DataSet(*hold_out(everything, 0.2, seed), classes=tuple("0123456789"), mean=(8.0,), std=(8.0,), white=16)


def synthetic(seed: int, size: int, test_size: int, shape: Sequence[int], classes: int) -> DataSet:
    """Images of any shape that can be learned: a random pattern for each class, under three times as much noise."""
    generator = torch.Generator().manual_seed(seed)
    patterns = torch.randint(64, (classes, *shape), dtype=torch.uint8, generator=generator)

    def draw(count: int) -> Split:
        labels = torch.arange(count) % classes
        return Split(
            patterns[labels] + torch.randint(193, (count, *shape), dtype=torch.uint8, generator=generator), labels
        )

    return DataSet(draw(size), draw(test_size), tuple(map(str, range(classes))), mean=(127.5,), std=(64.0,), white=255)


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


def described(inputs: Sequence[Input], seed: int, size: int, test_size: int) -> DataSet:
    """Generated arguments for a model that gives its own loss."""
    arguments = generate(inputs, size + test_size, seed)
    train = Split(select(arguments, slice(size)), torch.zeros(size))
    test = Split(select(arguments, slice(size, None)), torch.zeros(test_size))
    return DataSet(train, test, classes=(), keeps_dtypes=True)
