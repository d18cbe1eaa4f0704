"""The data sets that need no download."""

import math
from collections.abc import Sequence
from importlib.metadata import distribution

import numpy as np
import torch

from lockstep.data.dataset import DataSet, Numeric, Split, hold_out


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
