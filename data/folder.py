"""Images in a folder for each class, with or without train/, val/ and test/ above."""

import hashlib
import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from lockstep.core.errors import UserError
from lockstep.data import images
from lockstep.data.cache import OnDisk, cached, splits_of
from lockstep.data.dataset import DataSet, pixel_moments
from lockstep.data.splitting import Holdout

log = logging.getLogger("lockstep.data")

_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_SPLIT_OF = {spelling: split for split, spellings in _SPLITS.items() for spelling in spellings}

_Listing = dict[str, list[str]]  # the images of each class


def image_folder(path: Path, shape: Sequence[int], root: Path, holdout: Holdout) -> DataSet:
    if shape[0] not in (1, 3):
        raise UserError(f"data.shape starts with the channels: 1 for grey or 3 for colour, not {shape[0]}.")
    listings = _listings(path)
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
    samples = holdout.assign(labels, {split: sum(map(len, of.values())) for split, of in listings.items()})
    if "test" not in listings:
        log.info(f"           {path} has no test/, so {len(samples['test']):,} training images are held out for it")

    def decoded() -> Iterator[np.ndarray]:
        log.info(f"           decoding {len(files):,} images to {'x'.join(map(str, shape))}, once")
        yield from images.decode_all(path, files, shape)

    file = cached(root, f"{path.resolve()} {list(shape)}", _version(path, files), decoded())
    stored = OnDisk(file, torch.arange(len(files)), tuple(shape), torch.uint8)
    splits = splits_of(stored, labels, samples)
    mean, std = pixel_moments(splits["train"])
    return DataSet(
        splits["train"], splits["test"], classes, mean, std, splits.get("val"), white=255, digest=stored.digest()
    )


def _listings(path: Path) -> dict[str, _Listing]:
    """List the images of each split, train first. A folder named train with no folders in it is a class."""
    files = images.find(path)
    nested = {file.partition("/")[0] for file in files if file.count("/") > 1}
    divided = any(_SPLIT_OF.get(top.lower()) == "train" for top in nested)
    listings: dict[str, _Listing] = {split: {} for split in _SPLITS}
    loose = []
    for file in files:
        *folders, _ = file.split("/")
        split = _SPLIT_OF.get(folders[0].lower()) if divided and folders else "train"
        if split is None or (divided and folders and folders[0] not in nested):
            raise UserError(
                f"{path / folders[0]} has images, but not as train/<class>/, val/<class>/ or test/<class>/. "
                f"Sort them into those, or move it out of {path}."
            )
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
