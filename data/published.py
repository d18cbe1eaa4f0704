"""The published data sets, which are downloaded at their first use.

MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf) come as IDX files. CIFAR-10 and CIFAR-100
(Krizhevsky, Nair and Hinton) come as torchvision's files or as folders of images. Tiny Shakespeare is 1,115,394
characters of the plays, from Karpathy's char-rnn.
"""

import gzip
import hashlib
import logging
import math
import shutil
import socket
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet, Split
from lockstep.data.images import image_folder
from lockstep.data.splitting import Holdout, Lineage

log = logging.getLogger("lockstep.data")

_IDX_FILES = [f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
_CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
_CIFAR_FOLDERS = {10: "cifar-10-batches-py", 100: "cifar-100-python"}
_CIFAR_FILES = {
    10: ["batches.meta", "test_batch", *(f"data_batch_{n}" for n in range(1, 6))],
    100: ["meta", "test", "train"],
}
_HALF_RANGE = (127.5,)  # pixels go to [-1, 1]
_PLAYS = "tinyshakespeare.txt"
PLAYS_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
PLAYS_MD5 = "6fb458f1232090904fb40fe944165e91"
_TIMEOUT_SECONDS = 5


def locations(root: Path) -> dict[str, Path | None]:
    """Where each data set is, if it needs no download."""
    idx = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST"}
    found = {key: root / name if len(_idx_files(name, root)) == len(_IDX_FILES) else None for key, name in idx.items()}
    found |= {f"cifar{classes}": _cifar_location(classes, root) for classes in _CIFAR_FOLDERS}
    return found | {"shakespeare": root / _PLAYS if (root / _PLAYS).is_file() else None}


def mnist(root: Path, download: bool) -> DataSet:
    return DataSet(
        *_idx_splits("MNIST", root, download), tuple("0123456789"), (0.1307 * 255,), (0.3081 * 255,), white=255
    )


def fashion_mnist(root: Path, download: bool) -> DataSet:
    return DataSet(*_idx_splits("FashionMNIST", root, download), _CLOTHES, (0.2860 * 255,), (0.3530 * 255,), white=255)


def _idx_files(name: str, root: Path) -> list[Path]:
    folder = root / name / "raw"
    forms = ([path for path in (folder / file, folder / f"{file}.gz") if path.is_file()] for file in _IDX_FILES)
    return [paths[0] for paths in forms if paths]


def _idx_splits(name: str, root: Path, download: bool) -> tuple[Split, Split]:
    source = _Download(
        name, f"{name}/raw", f"its four IDX files, gzipped or not, as {name}/raw/{_IDX_FILES[0]} and so on"
    )
    _ensure(source, root, download, lambda: len(_idx_files(name, root)) == len(_IDX_FILES))
    paths = _idx_files(name, root)
    return _idx_split(*paths[:2]), _idx_split(*paths[2:])


def _idx_split(images_path: Path, labels_path: Path) -> Split:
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


def _cifar_location(classes: int, root: Path) -> Path | None:
    """torchvision's folder, else the images, else the archive."""
    folder, images, archive = _cifar_places(classes, root)
    if all((folder / file).is_file() for file in _CIFAR_FILES[classes]):
        return folder
    return images if (images / "train").is_dir() else archive if archive.is_file() else None


def _cifar_places(classes: int, root: Path) -> tuple[Path, Path, Path]:
    return root / _CIFAR_FOLDERS[classes], root / f"cifar{classes}", root / f"cifar-{classes}-python.tar.gz"


def cifar(classes: int, root: Path, download: bool) -> DataSet:
    folder, images, archive = _cifar_places(classes, root)
    if _cifar_location(classes, root) == images:
        data = image_folder(images, (3, 32, 32), root, Holdout(), legacy=True)  # its splits and depth are known
        if len(data.classes) != classes or data.val or not (images / "test").is_dir():
            raise UserError(f"{images} should have train/ and test/ alone, with {classes} classes. Use data=folder.")
        return replace(data, mean=_HALF_RANGE, std=_HALF_RANGE, lineage=Lineage())

    name = f"CIFAR{classes}"
    layout = f"the unpacked {folder.name}/, or images as {images.name}/{{train,test}}/<class>/*.png,"
    _ensure(
        _Download(name, folder.name, layout, archive.name),
        root,
        download,
        lambda: _cifar_location(classes, root) == folder,
    )

    import torchvision

    try:  # torchvision unpickles only files whose MD5 sums it knows
        loaded = [getattr(torchvision.datasets, name)(root, train=train) for train in (True, False)]
    except RuntimeError as error:
        raise UserError(f"{folder} fails its MD5 check. Replace it, or delete it to have it downloaded.") from error
    train, test = (
        Split(torch.from_numpy(s.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(s.targets)) for s in loaded
    )
    return DataSet(train, test, tuple(loaded[0].classes), _HALF_RANGE, _HALF_RANGE, white=255)


def shakespeare(root: Path, download: bool) -> Path:
    source = _Download("Shakespeare", ".", f"{PLAYS_URL}, as {_PLAYS},", single_file=(PLAYS_URL, _PLAYS, PLAYS_MD5))
    _ensure(source, root, download, (root / _PLAYS).is_file)
    if hashlib.md5((root / _PLAYS).read_bytes(), usedforsecurity=False).hexdigest() != PLAYS_MD5:
        log.warning(f"{root / _PLAYS} is not the usual text, so scores will not compare. Delete it to download that.")
    return root / _PLAYS


@dataclass(frozen=True)
class _Download:
    name: str  # of the class in torchvision.datasets, unless it is a single file
    folder: str  # that the download makes, under the root
    layout: str  # what to put under the root by hand
    archive: str | None = None  # a file under the root that spares the download
    single_file: tuple[str, str, str] | None = None  # its address, its name and its MD5 sum


def _ensure(source: _Download, root: Path, download: bool, present: Callable[[], bool]) -> None:
    """Download unless `present()`, whole or not at all. Jobs that arrive together wait for the first."""
    if present():
        return
    reason = "data.download is false"
    archive = root / source.archive if source.archive and (root / source.archive).is_file() else None
    if download or archive:
        try:
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(root / f".{source.name}.lock"):
                if not present():
                    _fetch(source, root, archive)
            return
        except (OSError, RuntimeError, HTTPException) as error:
            reason = f"the download failed ({str(error).strip().splitlines()[-1] if str(error) else repr(error)})"
    raise UserError(
        f"{source.name} is not under {root}, and {reason}.\n"
        f"Put {source.layout} there, or point data.root at a copy. data=digits needs no download."
    )


def _fetch(source: _Download, root: Path, archive: Path | None) -> None:
    """torchvision checks each file's MD5 sum in a scratch folder, and only then do the files move into place."""
    import torchvision

    scratch = root / f".{source.name}.partial"
    target = root / source.folder
    shutil.rmtree(scratch, ignore_errors=True)
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)  # torchvision sets none, and would wait for minutes behind a firewall
    try:
        if archive is None:
            log.info(f"Downloading {source.name} to {root}")
        if source.single_file:
            url, name, md5 = source.single_file
            torchvision.datasets.utils.download_url(url, scratch, name, md5)
        elif archive is None:
            getattr(torchvision.datasets, source.name)(scratch, download=True)
        elif torchvision.datasets.utils.check_integrity(archive, getattr(torchvision.datasets, source.name).tgz_md5):
            torchvision.datasets.utils.extract_archive(archive, scratch)
        else:
            raise UserError(f"{archive} fails its MD5 check. Replace it, or delete it to have it downloaded.")
        target.mkdir(parents=True, exist_ok=True)
        for file in (scratch / source.folder).iterdir():
            file.replace(target / file.name)
    finally:
        socket.setdefaulttimeout(previous)
        shutil.rmtree(scratch, ignore_errors=True)
