"""A data set: its splits, and what a model that was trained on it must remember."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lockstep.data.splitting import Holdout, stratified


class Inputs(Protocol):
    """A tensor, or a stand-in for one that would be too large."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def index_select(self, dim: int, index: Tensor, /) -> Tensor: ...

    def to(self, device: torch.device, /) -> "Inputs": ...


class Split(NamedTuple):
    inputs: Inputs  # images are uint8, [samples, channels, height, width]
    labels: Tensor  # class numbers or, for regression, the standardised target

    @property
    def size(self) -> int:
        return len(self.labels)

    def take(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs and labels of some samples, on the device of the labels."""
        samples = samples.to(self.labels.device)
        return self.inputs.index_select(0, samples), self.labels.index_select(0, samples)


@dataclass(frozen=True)
class Target:
    """The quantity that a regression predicts. A label is (value - mean) / std."""

    name: str
    mean: float
    std: float

    @classmethod
    def fit(cls, name: str, values: Tensor) -> "Target":
        return cls(name, *moments(values))

    def labels(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).float()


@dataclass(frozen=True)
class Numeric:
    """A table's column that gives one feature: (value - mean) / std, or 0 where it is missing."""

    name: str
    mean: float = 0.0
    std: float = 1.0
    flag_missing: bool = False  # a second feature, which is 1 where the value is missing


@dataclass(frozen=True)
class Categorical:
    """A table's column that gives a feature for each category: 1 for the row's, and 0 for the others."""

    name: str
    categories: list[str]  # "" stands for a missing value


Column = Numeric | Categorical


@dataclass(frozen=True)
class DataSet:
    train: Split
    test: Split
    classes: tuple[str, ...]
    mean: tuple[float, ...] = (0.0,)  # in the units of the stored inputs: one value, or one for each channel
    std: tuple[float, ...] = (1.0,)
    val: Split | None = None
    target: Target | None = None  # for regression, which has no classes
    white: int | None = None  # the value of a white pixel, if image files can be made into inputs
    columns: tuple[Column, ...] = ()  # if a table can
    digest: bytes = b""  # of the inputs, where they are the user's and so may change

    def data_info(self) -> dict[str, Any]:
        """All that using a trained model needs to know of its data, as it stands in data.json."""
        labels = (split.labels.cpu().numpy().tobytes() for split in (self.train, self.val, self.test) if split)
        return {
            "input_shape": list(self.input_shape),
            "classes": list(self.classes),
            "mean": list(self.mean),
            "std": list(self.std),
            "target": self.target and asdict(self.target),
            "white": self.white,
            "columns": [asdict(column) for column in self.columns],
            "fingerprint": hashlib.sha256(b"".join([self.digest, *labels])).hexdigest()[:16],
        }

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.train.inputs.shape[1:])

    def normalize(self, inputs: Tensor) -> Tensor:
        return normalize(inputs, self.mean, self.std)

    def with_validation(self, fraction: float, seed: int) -> "DataSet":
        if not fraction:
            return self
        splits = Holdout(seed, fraction).assign(self.train.labels, {"train": self.train.size, "test": 0})
        return replace(self, train=Split(*self.train.take(splits["train"])), val=Split(*self.train.take(splits["val"])))

    def to(self, device: torch.device) -> "DataSet":
        def moved(split: Split) -> Split:
            return Split(split.inputs.to(device), split.labels.to(device))

        return replace(self, train=moved(self.train), test=moved(self.test), val=self.val and moved(self.val))


def normalize(inputs: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    floats = inputs.to(torch.float32, copy=True)
    if len(mean) == 1:
        return floats.sub_(mean[0]).div_(std[0])
    return floats.sub_(floats.new_tensor(mean)[:, None, None]).div_(floats.new_tensor(std)[:, None, None])


def moments(values: Tensor) -> tuple[float, float]:
    """The mean and the standard deviation to scale by. Those of a constant leave its size alone."""
    if not values.numel() or values.min() == values.max():
        return float(values.flatten()[:1].sum()), 1.0
    doubles = values.double().numpy()  # NumPy's sums, unlike torch's, do not depend on the number of threads
    return float(doubles.mean()), float(doubles.std())


def pixel_moments(images: Split) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation, over evenly spaced images that have about four million pixels in all."""
    height, width = images.inputs.shape[2:]
    count = min(images.size, max(16, 2**22 // (height * width)))
    pixels, _ = images.take(torch.arange(count) * images.size // count)
    mean, std = zip(*map(moments, pixels.unbind(1)), strict=True)
    return mean, std


def hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Divide a split in two, with `fraction` of every class, to within one sample, in the second part."""
    held, samples = stratified(split.labels, fraction, seed), torch.arange(split.size)
    return Split(*split.take(samples[~held])), Split(*split.take(samples[held]))
