"""Telling the copies of a sample from samples that are equal by chance."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.core.randomness import bits
from lockstep.core.trees import leaves

_CHUNK_VALUES = 2**22
_COLUMNS = 256  # of a tensor or a text, from which a sample's chance is estimated
_FEW = 20  # distinct samples which, if each recurs often, are all that there can be
OFTEN = 4  # repeats of each sample, on average, from which samples are taken to be generated
_BACKGROUND = 2 / 3  # a value that fills this much of its column, as a one-hot code's zeros do, tells nothing
_LEAST_DEPENDENCE, _MOST_DEPENDENCE = 4, 100  # how many times more repeats real columns give than independent ones
_SIGNIFICANCE = 1e-3


def hash_of(parts: Iterable[Any]) -> int:
    """64 bits of a digest of some buffers. Run folders store them, so the digest must not change."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest(), "little")


@dataclass(frozen=True)
class Contents:
    """The inputs of a data set's samples, without their labels."""

    hashes: np.ndarray
    columns: Callable[[], Iterable[np.ndarray]]  # each has one value of every sample
    # Further hashes, which no samples share by chance: of an image's file, or of a row's group. 0 is none.
    names: tuple[np.ndarray, ...] = ()
    identified: "Contents | None" = None  # a table's rows with their ids, which tell copies where the values cannot

    @classmethod
    def of_columns(cls, columns: Sequence[np.ndarray]) -> "Contents":
        return cls(bits(*columns), lambda: columns)

    @classmethod
    def of_texts(cls, columns: Sequence[Sequence[str]]) -> "Contents":
        def characters() -> Iterator[np.ndarray]:
            for texts in columns:
                yield from np.array(texts, f"U{_COLUMNS}").view(np.uint32).reshape(len(texts), -1).T

        return cls(bits(*map(text_hashes, columns)), characters)

    @classmethod
    def of_tensors(cls, inputs: Any, hashes: np.ndarray | None = None) -> "Contents":
        """`inputs` are `Rows`, or tuples and dicts of them."""
        return cls(tensor_hashes(inputs) if hashes is None else hashes, partial(_spaced_columns, inputs))

    def copies(self, repeats: np.ndarray) -> np.ndarray:
        """Of the samples that are marked as `repeats` of others, those that chance does not explain.

        As in a control of false discoveries, they are the least likely ones, up to where there stop being
        significantly more repeats than chance would give.
        """
        count = len(self.hashes)
        if not repeats.any() or len(np.unique(self.hashes)) <= min(_FEW, count / OFTEN):
            return np.zeros(count, bool)
        order = np.argsort(self._chances)
        chances = self._chances[order]
        ends = np.searchsorted(chances, chances, side="right") - 1
        found = repeats[order].cumsum()[ends].astype(float)
        expected = self._dependence * count / 2 * chances.cumsum()[ends]
        poisson_tail = torch.special.gammainc(torch.from_numpy(found), torch.from_numpy(expected)).numpy()
        return repeats & (self._chances <= chances[poisson_tail < _SIGNIFICANCE].max(initial=-1))

    def originals(self) -> np.ndarray:
        """For each sample, the first of which it is a copy, or else itself."""
        _, first, which = np.unique(self.hashes, return_index=True, return_inverse=True)
        own = np.arange(len(which))
        found = np.where(self.copies(first[which] != own), first[which], own)
        return np.minimum(found, self.identified.originals()) if self.identified else found

    def named_in(self, hashes: np.ndarray) -> np.ndarray:
        names = np.array(self.names, np.uint64).reshape(-1, len(self.hashes))
        return np.isin(names, hashes[hashes != 0]).sum(axis=0) > 0

    @cached_property
    def _dependence(self) -> float:
        """Columns that depend on each other also give more pairs that differ in just one of them. Copies do not."""
        distinct = np.unique(self.hashes, return_index=True)[1]

        def hashed() -> Iterator[np.ndarray]:
            for position, column in enumerate(self.columns()):
                yield bits(position, column[distinct])

        whole = sum(hashed())
        equal, near = np.array([(_share_equal(each), _share_equal(whole - each)) for each in hashed()]).T
        with np.errstate(all="ignore"):
            excess = (near - _share_equal(distinct)) / (equal.prod() / equal * (1 - equal))
            return float(min(_LEAST_DEPENDENCE * np.nanmax([1, *excess]), _MOST_DEPENDENCE))

    @cached_property
    def _chances(self) -> np.ndarray:
        """The probability of drawing each sample, if its values were independent."""
        chances = np.ones(len(self.hashes))
        for column in self.columns():
            _, which, counts = np.unique(column, return_inverse=True, return_counts=True)
            shares = counts / len(column)
            chances *= np.where(shares > _BACKGROUND, 1, shares)[which]
        return chances


def _share_equal(values: np.ndarray) -> float:
    """Of all pairs, those of a value with itself included."""
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ counts / len(values) ** 2)


def text_hashes(texts: Iterable[str]) -> np.ndarray:
    return np.array([hash_of([text.encode()]) for text in texts], np.uint64)


def tensor_hashes(inputs: Any) -> np.ndarray:
    samples = (sample for chunk in _chunks(inputs) for sample in zip(*chunk, strict=True))
    return np.fromiter(map(hash_of, samples), np.uint64)


def _spaced_columns(inputs: Any) -> Iterator[np.ndarray]:
    def spaced(values: np.ndarray) -> np.ndarray:
        return values[:, np.unique(np.linspace(0, values.shape[1] - 1, _COLUMNS).astype(int))]

    for parts in zip(*([*map(spaced, chunk)] for chunk in _chunks(inputs)), strict=True):
        yield from np.concatenate(parts).T


def _chunks(inputs: Any) -> Iterator[list[np.ndarray]]:
    """Some samples at a time, with the bits of each input as integers shaped [samples, values]."""
    each = leaves(inputs)
    values = sum(math.prod(rows.shape[1:]) for rows in each)
    for samples in torch.arange(each[0].shape[0]).split(max(1, _CHUNK_VALUES // values)):
        yield [_integers(rows.index_select(0, samples)) for rows in each]


def _integers(values: Tensor) -> np.ndarray:
    return values.reshape(len(values), -1).view(torch.uint8).numpy().view(f"u{min(values.dtype.itemsize, 8)}")
