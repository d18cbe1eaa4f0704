"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), from IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet, Split
from lockstep.data.download import Source, ensure

_FILES = [f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
_CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def mnist(root: Path, download: bool) -> DataSet:
    return DataSet(*_splits("MNIST", root, download), tuple("0123456789"), (0.1307 * 255,), (0.3081 * 255,), white=255)


def fashion_mnist(root: Path, download: bool) -> DataSet:
    return DataSet(*_splits("FashionMNIST", root, download), _CLOTHES, (0.2860 * 255,), (0.3530 * 255,), white=255)


def location(name: str, root: Path) -> Path | None:
    """Where the data set is, if it needs no download."""
    return root / name if len(_found(name, root)) == len(_FILES) else None


def _found(name: str, root: Path) -> list[Path]:
    folder = root / name / "raw"
    forms = ([path for path in (folder / file, folder / f"{file}.gz") if path.is_file()] for file in _FILES)
    return [paths[0] for paths in forms if paths]


def _splits(name: str, root: Path, download: bool) -> tuple[Split, Split]:
    source = Source(name, f"{name}/raw", f"its four IDX files, gzipped or not, as {name}/raw/{_FILES[0]} and so on")
    ensure(source, root, download, lambda: bool(location(name, root)))
    paths = _found(name, root)
    return _split(*paths[:2]), _split(*paths[2:])


def _split(images_path: Path, labels_path: Path) -> Split:
    images, labels = _read_idx(images_path, axes=3), _read_idx(labels_path, axes=1)
    if images.shape != (len(labels), 28, 28) or labels.max() > 9:
        raise UserError(
            f"{images_path} and {labels_path.name} are not 28x28 images with one label from 0 to 9 each. "
            "Replace both, or delete them to have them downloaded."
        )
    return Split(images[:, None], labels.long())


def _read_idx(path: Path, axes: int) -> Tensor:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # by content: browsers unzip a download and keep its name
            content = gzip.decompress(content)
        magic, *shape = struct.unpack_from(f">{1 + axes}I", content)
        start = 4 * (1 + axes)
        if magic == 0x0800 + axes and 0 < len(content) - start == math.prod(shape):
            return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=start).view(shape)
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (OSError, EOFError, zlib.error, struct.error):
        pass
    raise UserError(f"{path} is not a whole IDX file. Replace it, or delete it to have it downloaded.")
