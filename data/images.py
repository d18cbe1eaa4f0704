"""Image files: finding them, and making each into uint8 pixels of one shape."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from lockstep.core.errors import UserError

log = logging.getLogger("lockstep.data")

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # a file's content decides among these, not its name
_CHUNK_PIXELS = 2**20
_STRAY_PIXELS = 0.001  # the share at either end of an image's values that may be dead or hot
ALL_LEVELS = (0, 2**16 - 1)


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
