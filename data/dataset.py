"""A data set held whole in memory."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.errors import UserError
from lockstep.randomness import Purpose, permutation


class Split(NamedTuple):
    inputs: Tensor  # images are uint8, [samples, channels, height, width]
    labels: Tensor  # class numbers or, for regression, the standardised target

    @property
    def size(self) -> int:
        return len(self.labels)

    def take(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs and labels of some samples, on the device of the labels."""
        return self.inputs.index_select(0, samples), self.labels.index_select(0, samples)


@dataclass(frozen=True)
class Target:
    """The quantity that a regression predicts. A label is (value - mean) / std."""

    name: str
    mean: float
    std: float


@dataclass(frozen=True)
class DataSet:
    train: Split
    test: Split
    classes: tuple[str, ...]
    mean: float = 0.0  # in the units of the stored inputs
    std: float = 1.0
    val: Split | None = None
    target: Target | None = None  # for regression, which has no classes

    def card(self) -> dict[str, Any]:
        """All that using a trained model needs to know of its data, as it stands in data.json."""
        return {
            "input_shape": list(self.input_shape),
            "classes": list(self.classes),
            "mean": [self.mean],
            "std": [self.std],
            "target": self.target and asdict(self.target),
        }

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.train.inputs.shape[1:])

    def normalize(self, inputs: Tensor) -> Tensor:
        return inputs.to(torch.float32, copy=True).sub_(self.mean).div_(self.std)

    def with_validation(self, fraction: float, seed: int) -> "DataSet":
        if not fraction:
            return self
        train, val = hold_out(self.train, fraction, seed)
        if not train.size or not val.size:
            raise UserError(
                f"data.val_fraction={fraction} splits {self.train.size} samples into {train.size} to train on and "
                f"{val.size} to validate on. Choose a share that leaves some for both."
            )
        return replace(self, train=train, val=val)

    def to(self, device: torch.device) -> "DataSet":
        def moved(split: Split) -> Split:
            return Split(split.inputs.to(device), split.labels.to(device))

        return replace(self, train=moved(self.train), test=moved(self.test), val=self.val and moved(self.val))


def hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Divide a split in two, with `fraction` of every class, to within one sample, in the second part."""
    shuffled = permutation(split.size, seed, Purpose.SPLIT, split.size)
    by_class = shuffled[np.argsort(split.labels.numpy()[shuffled], kind="stable")]
    count = round(split.size * fraction)
    held = torch.zeros(split.size, dtype=torch.bool)
    held[by_class[((np.arange(count) + 0.5) * split.size / max(count, 1)).astype(int)]] = True
    return Split(split.inputs[~held], split.labels[~held]), Split(split.inputs[held], split.labels[held])
