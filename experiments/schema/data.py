"""The `data` group."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from lockstep.experiments.schema.base import (
    BY_NAME,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Seed,
    Target,
    Text,
    Whole,
)

Outline = tuple[list[int], int]  # the shape of a sample, and the number of classes
Side = Annotated[Count, Field(le=4096)]
Column = Annotated[Text, BeforeValidator(lambda name: str(name) if type(name) is int else name)]


class Data(Section):
    root: Text | None
    download: bool
    seed: Seed
    val_fraction: Fraction
    duplicates: Literal["auto", "ignore"]
    crop: Whole
    flip: Literal["alternating"] | bool
    mixup: NonNegative
    shrink_until: Fraction
    shrink: Annotated[Fraction, Field(gt=0)]

    def outline(self) -> Outline | None:
        """None where only reading the data can tell."""
        return None


class Spirals(Data):
    name: Literal["spirals"]
    size: Count
    test_size: Count
    rotations: Positive
    noise: NonNegative

    def outline(self) -> Outline:
        return [2], 2


class Synthetic(Data):
    name: Literal["synthetic"]
    size: Count
    test_size: Count
    shape: Annotated[list[Count], Field(min_length=3, max_length=3)]
    classes: Annotated[Count, Field(ge=2)]

    def outline(self) -> Outline:
        return self.shape, self.classes


class Images(Data):
    name: Literal["digits", "mnist", "fashion_mnist", "cifar10", "cifar100"]

    def outline(self) -> Outline:
        shapes = {"digits": [1, 8, 8], "mnist": [1, 28, 28], "fashion_mnist": [1, 28, 28]}
        return shapes.get(self.name, [3, 32, 32]), 100 if self.name == "cifar100" else 10


class Files(Data):
    preparation: Literal["auto", "legacy"]


class Own(Files):
    test_fraction: Annotated[Fraction, Field(gt=0)] | None


class Folder(Own):
    name: Literal["folder"]
    path: Text
    shape: Annotated[list[Side], Field(min_length=3, max_length=3)]


class Csv(Own):
    name: Literal["csv"]
    path: Text
    header: bool | Annotated[list[Column], Field(min_length=1)]
    target: Column
    task: Literal["auto", "classification", "regression"]
    ignore: list[Column]
    categorical: list[Column]
    group: Column | None
    skip_unlabelled: bool
    ids: Literal["auto", "keep"]
    dates: Literal["auto", "day_first", "month_first", "none"]
    scaling: Literal["auto", "standard"]
    test_path: Text | None


class CustomData(Own, Target):
    name: Literal["custom"]
    collate: Text | None
    reading: Literal["auto", "once"]


class Corpus(Files):
    context: Count
    tokenizer: Text
    train_tokens: Annotated[int, Field(ge=1)] | None

    def outline(self) -> Outline:
        return [self.context], 0


class Shakespeare(Corpus):
    name: Literal["shakespeare"]


class OwnText(Corpus, Own):
    name: Literal["text"]
    path: Text
    test_path: Text | None
    field: Text | None
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"]


class Argument(Section):
    kind: Literal["feature", "token", "length", "mask"]
    shape: list[Count] = Field(default_factory=list)
    dtype: Literal["float32", "int64", "int32", "bool"] | None = None
    limit: Count | None = None


class Described(Data):
    name: Literal["described"]
    size: Count
    test_size: Count
    inputs: Annotated[list[Argument], Field(min_length=1)]


AnyData = Annotated[
    Spirals | Synthetic | Images | Folder | Csv | CustomData | Shakespeare | OwnText | Described, BY_NAME
]
