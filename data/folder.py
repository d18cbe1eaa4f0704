"""Images in a folder for each class, with or without train/, val/ and test/ above."""

import hashlib
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from lockstep.core.errors import UserError
from lockstep.data import images
from lockstep.data.cache import OnDisk, cached, content_bytes, splits_of
from lockstep.data.dataset import DataSet, pixel_moments
from lockstep.data.duplicates import Contents, hash_of, tensor_hashes
from lockstep.data.splitting import Holdout

log = logging.getLogger("lockstep.data")

_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_SPLIT_OF = {spelling: split for split, spellings in _SPLITS.items() for spelling in spellings}
_WITHIN_A_NAME = re.compile(f"(?<![a-z])({'|'.join(_SPLIT_OF)})(set|data|images)?(?![a-z])")  # as in seg_train

_Listing = dict[str, list[str]]  # the images of each class


def image_folder(path: Path, shape: Sequence[int], root: Path, holdout: Holdout, legacy: bool = False) -> DataSet:
    if shape[0] not in (1, 3):
        raise UserError(f"data.shape starts with the channels: 1 for grey or 3 for colour, not {shape[0]}.")
    listings = _listings(path, legacy)
    classes = tuple(sorted(listings["train"]))
    if len(classes) < 2:
        raise UserError(f"{path} needs images of at least two classes, as <class>/*.png or train/<class>/*.png.")
    for split, listing in listings.items():
        if unknown := sorted(set(listing) - set(classes)):
            raise UserError(
                f"{path}: {split} has classes that train lacks: {', '.join(unknown)}. Rename them or add them to train."
            )
    by_class = [listing.get(name, []) for listing in listings.values() for name in classes]
    files = [file for found in by_class for file in found]
    labels = torch.arange(len(classes)).repeat(len(listings)).repeat_interleave(torch.tensor([*map(len, by_class)]))
    sizes = {split: sum(map(len, of.values())) for split, of in listings.items()}
    version = _version(path, files)

    def remembered(name: str, find: Callable[[], ArrayLike]) -> np.ndarray:
        def chunks() -> Iterator[np.ndarray]:
            yield np.asarray(find(), np.uint64)

        with cached(root, f"{name} of {path.resolve()}", version, chunks()) as file:
            file.seek(0)
            return np.fromfile(file, np.uint64, content_bytes(file) // 8)

    levels = images.ALL_LEVELS
    if not legacy:
        black, white = remembered("levels", lambda: images.used_levels(path, files[: sizes["train"]])).tolist()
        levels = black, white
    form = str(list(shape))
    if levels != images.ALL_LEVELS:
        log.info(f"           in 16-bit images, {levels[0]:,} is black and {levels[1]:,} is white")
        form += str(levels)

    def decoded() -> Iterator[np.ndarray]:
        log.info(f"           decoding {len(files):,} images to {'x'.join(map(str, shape))}, once")
        yield from images.decode_all(path, files, shape, levels)

    file = cached(root, f"{path.resolve()} {form}", version, decoded())
    stored = OnDisk(file, torch.arange(len(files)), tuple(shape), torch.uint8)
    contents = Contents.of_tensors(stored, remembered(f"hashes {form}", lambda: tensor_hashes(stored)))
    if holdout.finds_copies:  # so that a run at another data.shape knows these images too
        of_files = remembered("files", lambda: [hash_of([(path / name).read_bytes()]) for name in files])
        contents = replace(contents, names=(of_files,))
    samples, lineage = holdout.assign(labels, sizes, contents)
    if "test" not in listings:
        log.info(f"           {path} has no test/, so {len(samples['test']):,} training images are held out for it")
    splits = splits_of(stored, labels, samples)
    mean, std = pixel_moments(splits["train"])
    return DataSet(
        splits["train"],
        splits["test"],
        classes,
        mean,
        std,
        splits.get("val"),
        white=255,
        levels=None if levels == images.ALL_LEVELS else levels,
        digest=stored.digest(),
        lineage=lineage,
    )


def _listings(path: Path, legacy: bool) -> dict[str, _Listing]:
    """List the images of each split, train first. A folder named train with no folders in it is a class."""
    files = images.find(path)
    nested = {file.partition("/")[0] for file in files if file.count("/") > 1}
    split_of = {top: _SPLIT_OF.get(top.lower()) for top in nested}
    within = {top: _SPLIT_OF[word[1]] for top in nested if (word := _WITHIN_A_NAME.search(top.lower()))}
    if not legacy and "train" in within.values() and len(set(within.values())) > 1:
        split_of |= within
    divided = "train" in split_of.values()
    listings: dict[str, _Listing] = {split: {} for split in _SPLITS}
    loose = []
    for file in files:
        *folders, _ = file.split("/")
        split = split_of.get(folders[0]) if divided and folders else "train"
        if split is None:
            raise UserError(
                f"{path / folders[0]} has images, but not as train/<class>/, val/<class>/ or test/<class>/. "
                f"Sort them into those, or move it out of {path}."
            )
        if divided and len(folders) > 2 and folders[0] == folders[1] and not legacy:  # as an archive unpacks
            del folders[0]
        if len(folders) > divided:  # macOS spells an accent in a file's name as a character of its own
            listings[split].setdefault(unicodedata.normalize("NFC", folders[divided]), []).append(file)
        else:
            loose.append(file)
    if loose and listings["train"]:
        images.leave_out(path, loose, "in no class's folder")
    return {split: listing for split, listing in listings.items() if listing or split == "train"}


def _version(path: Path, files: Sequence[str]) -> str:
    stamps = hashlib.sha256()
    for file in files:
        try:
            stat = os.stat(f"{path}/{file}")  # noqa: PTH116 - a Path for each file would treble the time
        except OSError as error:
            raise UserError(f"Cannot read {path / file}: {error.strerror}. Replace or remove it.") from error
        stamps.update(repr((file, stat.st_size, stat.st_mtime_ns)).encode())
    return stamps.hexdigest()[:16]
