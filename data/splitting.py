"""Which samples train, which validate and which test."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.randomness import Purpose, permutation

_TEST_FRACTION = 0.2


@dataclass(frozen=True)
class Holdout:
    """The shares to take from the training samples, for the splits that the data does not bring."""

    seed: int = 0
    val: float = 0.0  # of what the test split leaves
    test: float | None = None  # None is a fifth, unless the data has a test split

    def assign(self, labels: Tensor, sizes: Mapping[str, int], groups: Tensor | None = None) -> dict[str, Tensor]:
        """The samples of each split. `labels` holds the splits that the data brings, as `sizes` lists them."""
        splits = dict(zip(sizes, torch.arange(len(labels)).split(list(sizes.values())), strict=True))
        test = self.test or (0.0 if "test" in sizes else _TEST_FRACTION)
        for name, fraction in (("test", test), ("val", self.val)):
            if not fraction:
                continue
            if name in sizes:
                raise UserError(f"The data has a {name} split of its own. Remove data.{name}_fraction={fraction}.")
            pool = splits["train"]
            if groups is None:
                held = stratified(labels[pool], fraction, self.seed)
            else:
                held = _grouped(groups[pool], fraction, self.seed)
            if held.all() or not held.any():
                raise UserError(
                    f"data.{name}_fraction={fraction} splits {len(pool)} samples into {(~held).sum()} to train on and "
                    f"{held.sum()} to hold out. Choose a share that leaves some for both."
                )
            splits["train"], splits[name] = pool[~held], pool[held]
        return splits


def stratified(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """A mask of `fraction` of every class, to within one sample, or of every range of a quantity."""
    size = len(labels)
    shuffled = permutation(size, seed, Purpose.SPLIT, size)
    keys = labels.numpy()
    if labels.is_floating_point():  # with no ties to break, sorting by value would leave the seed nothing to choose
        keys = np.digitize(keys, np.quantile(keys, np.linspace(0.1, 0.9, 9)))
    by_class = shuffled[np.argsort(keys[shuffled], kind="stable")]
    count = round(size * fraction)
    held = torch.zeros(size, dtype=torch.bool)
    held[by_class[((np.arange(count) + 0.5) * size / max(count, 1)).astype(int)]] = True
    return held


def _grouped(groups: Tensor, fraction: float, seed: int) -> Tensor:
    """A mask of whole groups, in a random order for as long as that brings their share nearer to `fraction`."""
    names, sizes = groups.unique(return_counts=True)
    if len(names) < 2:
        raise UserError("data.group leaves too few groups to give each split one. Choose a column with more values.")
    order = torch.from_numpy(permutation(len(names), seed, Purpose.SPLIT, len(names)))
    last = (sizes[order].cumsum(0)[:-1] - fraction * len(groups)).abs().argmin()
    return torch.isin(groups, names[order[: last + 1]])
