"""Which samples train, which validate and which test."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.randomness import Purpose, bits, permutation
from lockstep.data.duplicates import Contents, hash_of

log = logging.getLogger("lockstep.data")

ANYWAY = "To score them all the same, add data.duplicates=ignore."
_TEST_FRACTION = 0.2
_SPLITS = ("train", "val", "test")

Hashes = Mapping[str, np.ndarray]  # of the samples of each split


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
    """The shares to take from the training samples, for the splits that the data does not bring."""

    seed: int = 0
    val: float = 0.0  # of what the test split leaves
    test: float | None = None  # None is a fifth, unless the data has a test split
    finds_copies: bool = False
    inherited: Hashes = field(default_factory=dict)

    def assign(
        self, labels: Tensor, sizes: Mapping[str, int], contents: Contents | None = None, groups: Tensor | None = None
    ) -> tuple[dict[str, Tensor], Lineage]:
        """The samples of each split. `labels` holds the splits that the data brings, as `sizes` lists them.

        A sample stays with its copies and its group, and in the split that it had for the starting weights.
        """
        splits = dict(zip(sizes, torch.arange(len(labels)).split(list(sizes.values())), strict=True))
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
            splits = _without_repeats(splits, units, before["train"])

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
        held = stratified(labels, fraction, self.seed)
        if not torch.isin(units[held], units[~held]).any():
            return held
        _, first, which = np.unique(units.numpy(), return_index=True, return_inverse=True)
        return stratified(labels[first], fraction, self.seed)[which]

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
