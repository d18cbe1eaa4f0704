"""Which samples train, validate and test. Copies stay together, and are told from samples that are equal by chance."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.randomness import Purpose, bits, permutation
from lockstep.core.trees import leaves

log = logging.getLogger("lockstep.data")

ANYWAY = "To score them all the same, add data.duplicates=ignore."
_TEST_FRACTION = 0.2
_SPLITS = ("train", "val", "test")

Hashes = Mapping[str, np.ndarray]  # of the samples of each split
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
        """`inputs` are as a `Split` has them."""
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


@dataclass(frozen=True)
class Lineage:
    """What the folds, and a run that starts from this one's weights, must know of the samples."""

    contents: Contents | None = None
    samples: Mapping[str, np.ndarray] = field(default_factory=dict)  # each split's positions in `contents`
    inherited: Hashes = field(default_factory=dict)  # from the run of the starting weights
    groups: np.ndarray | None = None  # for each training sample, if some belong together
    seen: np.ndarray | None = None  # the training samples that the starting weights were trained on

    @property
    def hashes(self) -> Hashes:
        known = np.array([self.contents.hashes, *self.contents.names] if self.contents else [])
        return {name: known[:, of].ravel() for name, of in self.samples.items()}


@dataclass(frozen=True)
class Holdout:
    """The shares to take from the training samples, for the splits that the data does not bring.

    A sample is known by a hash of its inputs. By that, copies stay in one split, and a run that starts from another's
    weights keeps that one's training samples out of its test set.
    """

    seed: int = 0
    val: float = 0.0  # of what the test split leaves
    test: float | None = None  # None is a fifth, unless the data has a test split
    finds_copies: bool = False
    inherited: Hashes = field(default_factory=dict)
    settled: Mapping[str, Tensor] = field(default_factory=dict)  # a trained model's splits, beside a new test set

    def assign(
        self, labels: Tensor, sizes: Mapping[str, int], contents: Contents | None = None, groups: Tensor | None = None
    ) -> tuple[dict[str, Tensor], Lineage]:
        """The samples of each split. `labels` holds the splits that the data brings, as `sizes` lists them.

        A sample stays with its copies and its group, and in the split that it had for the starting weights.
        """
        splits = dict(zip(sizes, torch.arange(len(labels)).split(list(sizes.values())), strict=True))
        given = splits | ({"train": torch.cat([*self.settled.values()])} if self.settled else {})
        units = torch.arange(len(labels)) if groups is None else groups
        before = {name: torch.zeros(len(labels), dtype=torch.bool) for name in _SPLITS}
        if contents and self.finds_copies:
            places = np.concatenate([_places(contents.hashes[of.numpy()], labels[of]) for of in splits.values()])
            contents = replace(contents, names=(*contents.names, places))
            _, first, which = np.unique(places, return_index=True, return_inverse=True)
            originals = np.minimum(contents.originals(), first[which])
            if copies := (originals != np.arange(len(labels))).sum():
                log.info(f"           {copies:,} samples are copies, and stay with their originals")
                units = _joined(units, originals)
            if self.inherited:
                before = {name: torch.isin(units, units[of]) for name, of in self._before(contents, originals).items()}
            splits = _without_repeats(given, units, before["train"])
        splits |= self.settled

        test = self.test or (0.0 if "test" in sizes else _TEST_FRACTION)
        for name, fraction in (("test", test), ("val", self.val)):
            if not fraction:
                continue
            if name in sizes:
                raise UserError(f"The data has a {name} split of its own. Remove data.{name}_fraction={fraction}.")
            pool = splits["train"]
            held = self._held(labels[pool], units[pool], fraction, groups is not None)
            if before["train"][pool[held]].any():
                log.info(f"           samples that the run of model.init_from knew stay in or out of its {name} split")
                held = (before[name] & ~before["train"])[pool]
                if (new := ~(before["train"] | before["val"] | before["test"])[pool]).any():
                    held[new] = self._held(labels[pool[new]], units[pool[new]], fraction, groups is not None)
                if not held.any():
                    raise UserError(
                        f"model.init_from was trained on the samples that a {name} split could hold. "
                        f"Train that run with data.{name}_fraction={fraction} too. {ANYWAY}"
                    )
            if held.all() or not held.any():
                raise UserError(
                    f"data.{name}_fraction={fraction} splits {len(pool)} samples into {(~held).sum()} to train on and "
                    f"{held.sum()} to hold out. Choose a share that leaves some for both."
                )
            splits["train"], splits[name] = pool[~held], pool[held]

        together = units[splits["train"]]
        return splits, Lineage(
            contents,
            {name: samples.numpy() for name, samples in splits.items()} if contents else {},
            self.inherited,
            together.numpy() if len(together.unique()) < len(together) else None,
            before["train"][splits["train"]].numpy() if self.inherited else None,
        )

    def _held(self, labels: Tensor, units: Tensor, fraction: float, are_groups: bool) -> Tensor:
        if are_groups:
            return _grouped(units, fraction, self.seed)
        held = _stratified(labels, fraction, self.seed)
        if not torch.isin(units[held], units[~held]).any():
            return held
        _, first, which = np.unique(units.numpy(), return_index=True, return_inverse=True)
        return _stratified(labels[first], fraction, self.seed)[which]

    def _before(self, contents: Contents, originals: np.ndarray) -> dict[str, np.ndarray]:
        """Mark the samples that each split of the starting weights' run had."""
        inherited = {name: self.inherited.get(name, contents.hashes[:0]) for name in _SPLITS}
        found = {name: np.isin(contents.hashes, hashes) for name, hashes in inherited.items()}
        held_out = found["val"] | found["test"]
        known = contents.copies(found["train"] | held_out)
        has_copies = np.bincount(originals)[originals] > 1
        found["train"] &= has_copies | ~held_out  # a held-out sample may equal a training sample by chance
        return {name: (known & found[name]) | contents.named_in(inherited[name]) for name in _SPLITS}


def _places(hashes: np.ndarray, labels: Tensor) -> np.ndarray:
    """Name each sample by its place in its file. However few values they have, two files are not equal by chance."""
    return bits(np.uint64(hash_of([hashes, labels.numpy()])), np.arange(len(hashes)))


def _joined(units: Tensor, originals: np.ndarray) -> Tensor:
    """Merge each sample's unit with that of its original."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    own = units.numpy()
    links = coo_array((np.ones(len(own)), (own, own[originals])), shape=(len(own), len(own)))
    return torch.from_numpy(connected_components(links, directed=False)[1][own]).long()


def _without_repeats(splits: dict[str, Tensor], units: Tensor, seen: Tensor) -> dict[str, Tensor]:
    """Take out of a given validation or test split what an earlier split has, or the starting weights have seen."""
    kept = {"train": splits["train"]}
    for name in filter(splits.__contains__, ("val", "test")):
        samples = splits[name]
        repeats = torch.isin(units[samples], units[torch.cat([*kept.values()])]) | seen[samples]
        source = "what model.init_from was trained on" if seen[samples].any() else f"the {' or '.join(kept)} split"
        check_repeats(int(repeats.sum()), len(samples), f"{name} samples are also in {source}")
        kept[name] = samples[~repeats]
    return kept


def check_repeats(count: int, total: int, problem: str) -> None:
    """Say that some held-out samples are left out, or refuse if that is half of them."""
    if count and 2 * count >= total:
        raise UserError(f"{count:,} of the {total:,} {problem}. Give other ones. {ANYWAY}")
    if count:
        log.info(f"           {count:,} of the {total:,} {problem}, and are not scored")


def _stratified(labels: Tensor, fraction: float, seed: int) -> Tensor:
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

    # Keeping a piece of each chunk, to join them later, would fragment the heap until it is as large as the data.
    count = leaves(inputs)[0].shape[0]
    tables = [np.empty_like(first, shape=(count, first.shape[1])) for first in map(spaced, next(_chunks(inputs)))]
    start = 0
    for chunk in _chunks(inputs):
        for table, values in zip(tables, chunk, strict=True):
            table[start : start + len(values)] = spaced(values)
        start += len(chunk[0])
    for table in tables:
        yield from table.T


def _chunks(inputs: Any) -> Iterator[list[np.ndarray]]:
    """Some samples at a time, with the bits of each input as integers shaped [samples, values]."""
    each = leaves(inputs)
    values = sum(math.prod(rows.shape[1:]) for rows in each)
    for samples in torch.arange(each[0].shape[0]).split(max(1, _CHUNK_VALUES // values)):
        yield [_integers(rows.index_select(0, samples)) for rows in each]


def _integers(values: Tensor) -> np.ndarray:
    return values.reshape(len(values), -1).view(torch.uint8).numpy().view(f"u{min(values.dtype.itemsize, 8)}")
