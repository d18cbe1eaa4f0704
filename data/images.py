"""Folders of small images, one folder a class, decoded once and cached."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from data.dataset import Split
from lockstep.errors import UserError
from lockstep.runs.files import write_atomically

log = logging.getLogger("lockstep.data")

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
_SPLITS = ("train", "test")

_Listing = dict[str, list[os.DirEntry[str]]]  # the images of each class


def read_image_folders(root: Path, classes: int, side: int) -> tuple[Split, Split, tuple[str, ...]]:
    """The training and test splits under `root`, and the class names. Classes are matched by name."""
    listings = [_list(root / split) for split in _SPLITS]
    names = tuple(listings[0])
    if unmatched := set(names) ^ set(listings[1]):
        raise UserError(
            f"{root}: only one of train/ and test/ has {', '.join(sorted(unmatched))}. Add it to the other."
        )
    if len(names) != classes:
        raise UserError(f"{root} should have {classes} class folders with images in each split, but has {len(names)}.")

    entries = (entry for listing in listings for images in listing.values() for entry in images)
    stamps = [(entry.path[len(str(root)) :], (stat := entry.stat()).st_size, stat.st_mtime_ns) for entry in entries]
    fingerprint = hashlib.sha256(repr(stamps).encode()).hexdigest()
    cache = root / "decoded.safetensors"
    pixels = _cached(cache, fingerprint) or _decode_into(cache, fingerprint, listings, side)
    train, test = (
        Split(pixels[split], torch.tensor([label for label, name in enumerate(names) for _ in listing[name]]))
        for split, listing in zip(_SPLITS, listings, strict=True)
    )
    return train, test, names


def _list(folder: Path) -> _Listing:
    def visible(path: Path | str) -> list[os.DirEntry[str]]:
        return sorted((entry for entry in os.scandir(path) if not entry.name.startswith(".")), key=lambda e: e.name)

    try:
        files = {entry.name: visible(entry.path) for entry in visible(folder) if entry.is_dir()}
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename}: {error.strerror}. It should hold a folder for each class."
        ) from error
    listing = {name: [file for file in found if file.name.lower().endswith(_SUFFIXES)] for name, found in files.items()}
    if strays := sum(map(len, files.values())) - sum(map(len, listing.values())):
        log.warning(f"Leaving out {strays} files under {folder} that do not end in {', '.join(_SUFFIXES)}.")
    return {name: images for name, images in listing.items() if images}


def _cached(cache: Path, fingerprint: str) -> dict[str, torch.Tensor] | None:
    with suppress(OSError, SafetensorError), safe_open(cache, "pt") as file:
        if file.metadata() == {"fingerprint": fingerprint}:
            return {split: file.get_tensor(split) for split in _SPLITS}
    return None


def _decode_into(cache: Path, fingerprint: str, listings: list[_Listing], side: int) -> dict[str, torch.Tensor]:
    def decode() -> dict[str, torch.Tensor]:
        log.info(f"Decoding the images under {cache.parent}")
        arrays = (
            [_decode(entry.path, side) for images in listing.values() for entry in images] for listing in listings
        )
        stacks = (torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() for images in arrays)
        return dict(zip(_SPLITS, stacks, strict=True))

    if not os.access(cache.parent, os.W_OK):
        log.warning(f"{cache.parent} is read-only, so the decoded images cannot be cached.")
        return decode()
    with FileLock(cache.with_name(".decoded.lock")):
        if not (pixels := _cached(cache, fingerprint)):
            write_atomically(cache, save(pixels := decode(), {"fingerprint": fingerprint}), durable=True)
        return pixels


def _decode(path: str, side: int) -> np.ndarray:
    try:
        with Image.open(path) as image:
            if image.size != (side, side):
                raise UserError(f"{path} is {image.width}x{image.height}, not {side}x{side}. Replace or remove it.")
            if image.mode.startswith(("I", "F")):  # converting would clip it to 8 bits
                raise UserError(f"{path} has more than 8 bits a pixel. Replace or remove it.")
            return np.asarray(image.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image ({error}). Replace or remove it.") from error
