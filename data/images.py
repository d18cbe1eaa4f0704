"""Image files as uint8 pixels of one shape, and a data set with a folder of them for each class."""

import hashlib
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageOps, UnidentifiedImageError

from lockstep.core.errors import UserError
from lockstep.data.cache import OnDisk, cached, remembered, splits_of
from lockstep.data.dataset import DataSet, pixel_moments
from lockstep.data.splitting import Contents, Holdout, hash_of, tensor_hashes

log = logging.getLogger("lockstep.data")

_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_SPLIT_OF = {spelling: split for split, spellings in _SPLITS.items() for spelling in spellings}
_WITHIN_A_NAME = re.compile(f"(?<![a-z])({'|'.join(_SPLIT_OF)})(set|data|images)?(?![a-z])")  # as in seg_train

_Listing = dict[str, list[str]]  # the images of each class
SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # a file's content decides among these, not its name
_CHUNK_PIXELS = 2**20
_STRAY_PIXELS = 0.001  # the share at either end of an image's values that may be dead or hot
ALL_LEVELS = (0, 2**16 - 1)


def image_folder(path: Path, shape: Sequence[int], root: Path, holdout: Holdout, legacy: bool = False) -> DataSet:
    """With or without train/, val/ and test/ above the classes."""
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

    def once(name: str, find: Callable[[], ArrayLike]) -> np.ndarray:
        return remembered(root, f"{name} of {path.resolve()}", version, find)

    levels = ALL_LEVELS
    if not legacy:
        black, white = once("levels", lambda: used_levels(path, files[: sizes["train"]])).tolist()
        levels = black, white
    form = str(list(shape))
    if levels != ALL_LEVELS:
        log.info(f"           in 16-bit images, {levels[0]:,} is black and {levels[1]:,} is white")
        form += str(levels)

    def decoded() -> Iterator[np.ndarray]:
        log.info(f"           decoding {len(files):,} images to {'x'.join(map(str, shape))}, once")
        yield from decode_all(path, files, shape, levels)

    file = cached(root, f"{path.resolve()} {form}", version, decoded())
    stored = OnDisk(file, torch.arange(len(files)), tuple(shape), torch.uint8)
    contents = Contents.of_tensors(stored, once(f"hashes {form}", lambda: tensor_hashes(stored)))
    if holdout.finds_copies:  # so that a run at another data.shape knows these images too
        of_files = once("files", lambda: [hash_of([(path / name).read_bytes()]) for name in files])
        contents = replace(contents, names=(of_files,))
    samples, lineage = holdout.assign(labels, sizes, contents)
    if "test" not in listings:
        log.info(f"           {path} has no test/, so {len(samples['test']):,} training images are held out for it")
    splits = splits_of(stored, labels, samples)
    mean, std = pixel_moments(splits["train"])
    return DataSet(
        **splits,
        classes=classes,
        mean=mean,
        std=std,
        white=255,
        levels=None if levels == ALL_LEVELS else levels,
        digest=file.digest(),
        lineage=lineage,
    )


def _listings(path: Path, legacy: bool) -> dict[str, _Listing]:
    """List the images of each split, train first. A folder named train with no folders in it is a class."""
    files = find(path)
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
        leave_out(path, loose, "in no class's folder")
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


def find(folder: Path) -> list[str]:
    """The images at any depth, relative to `folder`, by name. Hidden entries do not count; other files are reported."""
    files = list(walk(str(folder)))
    if strays := [file for file in files if not file.lower().endswith(SUFFIXES)]:
        leave_out(folder, strays, "not named as images")
    return [file for file in files if file.lower().endswith(SUFFIXES)]


def leave_out(folder: Path, files: Sequence[str], reason: str) -> None:
    examples = ", ".join(files[:3]) + (", ..." if len(files) > 3 else "")
    log.warning(f"Leaving out {len(files):,} of the files under {folder}, as they are {reason}: {examples}")


def walk(folder: str, prefix: str = "", ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """The files at any depth that are not hidden, relative to `folder`, by name."""
    if (real := os.path.realpath(folder)) in ancestors:
        raise UserError(f"{folder} is a link to a folder that holds it. Remove the link.")
    try:
        with os.scandir(folder) as found:
            entries = sorted((entry.name, entry.is_dir()) for entry in found if not entry.name.startswith("."))
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    for name, is_folder in entries:
        if is_folder:
            yield from walk(f"{folder}/{name}", f"{prefix}{name}/", (*ancestors, real))
        else:
            yield prefix + name


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def used_levels(folder: Path, files: Sequence[str]) -> tuple[int, int]:
    """The values of 16-bit images that stand for black and white: the narrowest round range that holds their own."""
    ends: list[int] = []
    for file in files:
        with _opened(f"{folder}/{file}") as image:
            if is_deep(image):
                ends.extend(np.quantile(_deep_values(image), [_STRAY_PIXELS, 1 - _STRAY_PIXELS]).astype(int).tolist())
    for span in (2**depth for depth in range(8, 16) if ends):
        black = min(ends) - min(ends) % (span // 2)
        if max(ends) < black + span:
            return black, black + span - 1
    return ALL_LEVELS


def decode_all(
    folder: Path, files: Sequence[str], shape: Sequence[int], levels: Sequence[int] = ALL_LEVELS
) -> Iterator[np.ndarray]:
    """The files' pixels in order, as chunks [images, channels, height, width]."""
    chunk = min(256, max(1, _CHUNK_PIXELS // (shape[1] * shape[2])))
    threads = min(8, torch.get_num_threads())

    def decode_from(start: int) -> np.ndarray:
        return np.stack([decode(f"{folder}/{file}", shape, levels) for file in files[start : start + chunk]])

    starts = range(0, len(files), chunk)
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(starts), threads):  # a round at a time, so that few chunks wait in memory
            yield from pool.map(decode_from, starts[first : first + threads])


def decode(path: str, shape: Sequence[int], levels: Sequence[int] = ALL_LEVELS) -> np.ndarray:
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return pixels(image, shape, levels)


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        # Given a name and not a file, Pillow maps an uncompressed TIFF, and scrambles one that is to be turned.
        with Path(path).open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is too large. {error} Shrink or remove it.") from error
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not a readable image. Replace or remove it.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not a readable image ({error}). Replace or remove it.") from error


def _deep_values(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > ALL_LEVELS[1]:
        raise ValueError("its pixels are not whole numbers of 8 or 16 bits")
    return values


def pixels(image: Image.Image, shape: Sequence[int], levels: Sequence[int] = ALL_LEVELS) -> np.ndarray:
    """An image in eight bits, on white where it is transparent, and stretched to `shape`."""
    channels, height, width = shape
    if is_deep(image):  # which `convert` would clip
        image = Image.fromarray(np.interp(_deep_values(image), levels, (0, 255)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
