"""A data set: its splits, and what a model that was trained on it must remember."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lockstep.core.batch import IGNORED, Inputs
from lockstep.core.containers import upload
from lockstep.core.trees import leaves, leaves_by_path, tree_map
from lockstep.data.splitting import Holdout, Lineage
from lockstep.data.vocabulary import Vocabulary

if TYPE_CHECKING:
    from lockstep.data.source import Source

_DESCRIBED_SAMPLES = 64

Redraw = Callable[[Tensor, Sequence[int]], tuple[Inputs, Tensor]]  # training samples, and a seed for each


class Split(NamedTuple):
    """Any tensor here may be a stand-in for one that would be too large, with its `shape`, `to` and `index_select`."""

    inputs: Any  # a tensor, or tuples and dicts of them. Images are uint8, [samples, channels, height, width]
    labels: Any  # class numbers, a standardised target, next tokens, or whatever a custom task has

    @property
    def size(self) -> int:
        return len(self.labels)

    def take(self, samples: Tensor) -> tuple[Inputs, Tensor]:
        """The inputs and labels of some samples, on the device of the labels."""
        on_device = upload(samples, self.labels.device)

        def select(rows: Any) -> Tensor:  # a stand-in gets its index on the host
            return rows.index_select(0, on_device if isinstance(rows, Tensor) else samples)

        return tree_map(select, self.inputs), select(self.labels)


@dataclass(frozen=True)
class RegressionTarget:
    """The quantity that a regression predicts. A label is (value - mean) / std."""

    name: str
    mean: float
    std: float

    @classmethod
    def fit(cls, name: str, values: Tensor) -> "RegressionTarget":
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
    dates: str | None = None  # if the values are days since 1970: day_first, month_first, or auto if no cell told
    first_year: int | None = None  # of the hundred that a year of two digits may stand for


@dataclass(frozen=True)
class Categorical:
    """A table's column that gives a feature for each category: 1 for the row's, and 0 for the others."""

    name: str
    categories: list[str]  # "" stands for a missing value


Column = Numeric | Categorical


@dataclass(frozen=True)
class Clipping:
    """Keeps a table's standardised numbers among those that the model was trained on."""

    features: list[int]  # the positions of the numbers
    limit: float  # of each number
    norm: float  # the limit of the Euclidean norm of a row's numbers
    scale: float  # by which they are then multiplied
    tails: list[tuple[int, float]] | None = None  # the positions with a wider limit, which are no part of the norm

    def limits(self, width: int) -> Tensor:
        """Each feature's limit, or 0 if it is no number."""
        limits = torch.zeros(width)
        limits[self.features] = self.limit
        for position, limit in self.tails or ():
            limits[position] = limit
        return limits

    def apply(self, rows: Tensor, limits: Tensor) -> Tensor:
        numbers = rows.minimum(limits).maximum(-limits)
        is_tail = limits > self.limit
        norms = torch.where(is_tail, 0.0, numbers).square().sum(-1, keepdim=True).sqrt()
        excess = torch.where(is_tail, 1.0, (norms / self.norm).clamp(min=1.0))
        return torch.where(limits > 0, numbers * self.scale / excess, rows)


@dataclass(frozen=True)
class DataSet:
    train: Split
    test: Split
    classes: tuple[str, ...]
    mean: tuple[float, ...] = (0.0,)  # in the units of the stored inputs: one value, or one for each channel
    std: tuple[float, ...] = (1.0,)
    val: Split | None = None
    target: RegressionTarget | None = None  # for regression, which has no classes
    white: int | None = None  # the value of a white pixel, if image files can be made into inputs
    levels: tuple[int, int] | None = None  # those of a 16-bit image that are black and white, if not 0 and 65,535
    columns: tuple[Column, ...] = ()  # if a table can be made into inputs
    clipping: Clipping | None = None  # which the stored inputs have been through
    header: tuple[str, ...] = ()  # the names that a table without a header was given
    digest: bytes = b""  # of the inputs, where they are the user's and so may change
    keeps_dtypes: bool = False  # whether inputs reach the model as they are, and not as normalised float32
    binary: bool = False  # whether the model gives one logit for the two classes
    custom_labels: bool = False  # whether only the user's loss understands them
    vocabulary: Vocabulary | None = None  # if the inputs are tokens. Labels of no other kind are the next tokens
    largest_id: int = 0  # among the inputs and labels that are tokens
    text_columns: tuple[str, ...] = ()  # the names of a sample's texts, if a tokenizer made its inputs of those
    lineage: Lineage = field(default_factory=Lineage)
    redraw: Redraw | None = None  # reads training samples again, if the Dataset transforms them at random
    source: "Source | None" = None  # of the training batches, if a DataLoader makes them
    join: Callable[[Inputs, Tensor], Any] | None = None  # puts labels back where the Dataset had them
    whole_batches: bool = False  # whether an objective gets the labels with the inputs

    @property
    def splits(self) -> dict[str, Split]:
        return {name: split for name in ("train", "val", "test") if (split := getattr(self, name))}

    @property
    def is_endless(self) -> bool:
        return self.source is not None and self.source.steps_per_epoch is None

    @property
    def task(self) -> str:
        if self.classes:
            return "binary" if self.binary else "classification"
        if self.target:
            return "regression"
        return "custom" if self.custom_labels else "language" if self.vocabulary else "unlabelled"

    @property
    def num_classes(self) -> int | None:
        """For a user's loss or metric that takes an argument of this name. None where the labels do not tell it."""
        if self.task == "language" and self.vocabulary:
            return self.vocabulary.size
        if self.custom_labels:
            return self.train.labels.shape[1] if self.train.labels.ndim == 2 else None
        return len(self.classes) or 1

    @property
    def is_windows(self) -> bool:
        """Whether the samples are windows of a text, of which there may be too many to list."""
        return not isinstance(self.train.labels, Tensor)

    @property
    def has_ignored(self) -> bool:
        return bool(self.classes) and bool((self.train.labels == IGNORED).any())

    @property
    def fingerprint(self) -> str:
        labels = (split.labels.cpu().numpy().tobytes() for split in self.splits.values() if not self.is_windows)
        return hashlib.sha256(b"".join([self.digest, *labels])).hexdigest()[:16]

    def info(self) -> dict[str, Any]:
        """All that using a trained model needs to know of its data, as it stands in data.json."""
        return {
            "input_shape": list(self.input_shape),
            "inputs": self._described_inputs(),
            "task": self.task,
            "label_shape": list(self.train.labels.shape[1:]),
            "classes": list(self.classes),
            "mean": list(self.mean),
            "std": list(self.std),
            "target": self.target and asdict(self.target),
            "white": self.white,
            "levels": self.levels and list(self.levels),
            "columns": [*map(_stored, self.columns)],
            "clipping": self.clipping and _stored(self.clipping),
            "header": list(self.header),
            "vocabulary": self.vocabulary and self.vocabulary.stored(),
            "largest_id": self.largest_id,
            "text_columns": list(self.text_columns),
            "fingerprint": self.fingerprint,
        } | ({"endless": True} if self.is_endless else {})

    def _described_inputs(self) -> list[dict[str, Any]]:
        """Each tensor that the model gets. Whole numbers come with the range that the first samples have."""
        first, _ = self.train.take(
            torch.arange(min(self.train.size, _DESCRIBED_SAMPLES if self.keeps_dtypes and not self.source else 1))
        )
        described = []
        for path, values in leaves_by_path(self.prepare(first)).items():
            if not (isinstance(values, Tensor) and values.numel()):
                continue
            entry = {
                "path": list(path),
                "shape": list(values.shape[1:]),
                "dtype": str(values.dtype).removeprefix("torch."),
            }
            whole = not (values.is_floating_point() or values.is_complex())
            described.append(entry | {"range": [int(values.min()), int(values.max())]} if whole else entry)
        return described

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one sample. For several inputs, the number of their values."""
        shapes = [tuple(rows.shape[1:]) for rows in leaves(self.train.inputs)]
        return shapes[0] if len(shapes) == 1 and shapes[0] else (sum(map(math.prod, shapes)),)

    def prepare(self, inputs: Inputs) -> Inputs:
        """From stored inputs to the model's. Of several, only those that are floats already become float32."""
        if self.keeps_dtypes:
            return inputs
        if len(leaves(inputs)) > 1:
            return tree_map(lambda values: values.float() if values.is_floating_point() else values, inputs)
        return tree_map(lambda values: normalize(values, self.mean, self.std), inputs)

    def given(self, inputs: Inputs, labels: Tensor) -> Inputs:
        """What the model or the objective gets."""
        is_joined = self.whole_batches and not self.source and self.task != "unlabelled"
        if not is_joined:
            return inputs
        return self.join(inputs, labels) if self.join else (inputs, labels)

    def examples(self, split: Split, samples: Tensor) -> tuple[Inputs, Tensor]:
        """Some samples as they are given, and their labels."""
        inputs, labels = split.take(samples)
        return self.given(self.prepare(inputs), labels), labels

    def first_inputs(self, count: int) -> Inputs:
        return self.examples(self.train, torch.arange(count) % self.train.size)[0]

    def mapped(self, function: Callable[[str, Inputs, Tensor], tuple[Inputs, Tensor]]) -> "DataSet":
        """With a function of a split's name, inputs and labels applied to each, and to samples that are drawn again."""
        splits: dict[str, Any] = {name: Split(*function(name, *split)) for name, split in self.splits.items()}
        redraw = self.redraw
        return replace(self, **splits, redraw=redraw and (lambda *which: function("train", *redraw(*which))))

    def with_validation(self, fraction: float, seed: int) -> "DataSet":
        if not fraction:
            return self
        train, val = hold_out(self.train, fraction, seed)
        return replace(self, train=train, val=val)

    def with_classes(self, classes: Sequence[str], numbers: Sequence[int]) -> "DataSet":
        """With other `classes`, among which each of its own has the given number."""

        def relabelled(_split: str, inputs: Inputs, labels: Tensor) -> tuple[Inputs, Tensor]:
            return inputs, torch.tensor(numbers)[labels.clamp(min=0)].where(labels != IGNORED, IGNORED)

        return replace(self.mapped(relabelled), classes=tuple(classes))

    def to(self, device: torch.device) -> "DataSet":
        def moved(split: Split) -> Split:
            return type(split)(tree_map(lambda rows: rows.to(device), split.inputs), split.labels.to(device))

        return replace(self, train=moved(self.train), test=moved(self.test), val=self.val and moved(self.val))


def _stored(step: Column | Clipping) -> dict[str, Any]:
    return {key: value for key, value in asdict(step).items() if value is not None}


def normalize(inputs: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    floats = inputs.to(torch.float32, copy=True)
    if len(mean) == 1:
        return floats.sub_(mean[0]).div_(std[0])
    by_channel = upload(torch.tensor([mean, std], dtype=torch.float32), floats.device)[:, :, None, None]
    return floats.sub_(by_channel[0]).div_(by_channel[1])


def moments(values: Tensor) -> tuple[float, float]:
    """Return the mean and the standard deviation to standardise by. A constant gets a deviation of 1."""
    if not values.numel() or values.min() == values.max():
        return float(values.flatten()[:1].sum()), 1.0
    doubles = values.double().numpy()  # NumPy's sums, unlike torch's, do not depend on the number of threads
    return float(doubles.mean()), float(doubles.std())


def pixel_moments(images: Split) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation, over evenly spaced images that have about four million pixels in all."""
    height, width = leaves(images.inputs)[0].shape[2:]
    count = min(images.size, max(16, 2**22 // (height * width)))
    (pixels,) = leaves(images.take(torch.arange(count) * images.size // count)[0])
    mean, std = zip(*map(moments, pixels.unbind(1)), strict=True)
    return mean, std


def hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Divide a split in two, with `fraction` of every class, to within one sample, in the second part."""
    samples, _ = Holdout(seed, fraction).assign(split.labels, {"train": split.size, "test": 0})
    return Split(*split.take(samples["train"])), Split(*split.take(samples["val"]))
