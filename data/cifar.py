"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), from torchvision's files or from folders of images."""

from dataclasses import replace
from pathlib import Path

import torch

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet, Split
from lockstep.data.download import Source, ensure
from lockstep.data.folder import image_folder
from lockstep.data.splitting import Holdout, Lineage

_FOLDERS = {10: "cifar-10-batches-py", 100: "cifar-100-python"}
_FILES = {10: ["batches.meta", "test_batch", *(f"data_batch_{n}" for n in range(1, 6))], 100: ["meta", "test", "train"]}
_HALF_RANGE = (127.5,)  # pixels go to [-1, 1]


def location(classes: int, root: Path) -> Path | None:
    """Where the data set is, if it needs no download: torchvision's folder, else the images, else the archive."""
    folder, images, archive = _places(classes, root)
    if all((folder / file).is_file() for file in _FILES[classes]):
        return folder
    return images if (images / "train").is_dir() else archive if archive.is_file() else None


def _places(classes: int, root: Path) -> tuple[Path, Path, Path]:
    return root / _FOLDERS[classes], root / f"cifar{classes}", root / f"cifar-{classes}-python.tar.gz"


def cifar(classes: int, root: Path, download: bool) -> DataSet:
    folder, images, archive = _places(classes, root)
    if location(classes, root) == images:
        data = image_folder(images, (3, 32, 32), root, Holdout(), legacy=True)  # its splits and depth are known
        if len(data.classes) != classes or data.val or not (images / "test").is_dir():
            raise UserError(f"{images} should have train/ and test/ alone, with {classes} classes. Use data=folder.")
        return replace(data, mean=_HALF_RANGE, std=_HALF_RANGE, lineage=Lineage())

    name = f"CIFAR{classes}"
    layout = f"the unpacked {folder.name}/, or images as {images.name}/{{train,test}}/<class>/*.png,"
    ensure(Source(name, folder.name, layout, archive.name), root, download, lambda: location(classes, root) == folder)

    import torchvision

    try:  # torchvision unpickles only files whose MD5 sums it knows
        loaded = [getattr(torchvision.datasets, name)(root, train=train) for train in (True, False)]
    except RuntimeError as error:
        raise UserError(f"{folder} fails its MD5 check. Replace it, or delete it to have it downloaded.") from error
    train, test = (
        Split(torch.from_numpy(s.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(s.targets)) for s in loaded
    )
    return DataSet(train, test, tuple(loaded[0].classes), _HALF_RANGE, _HALF_RANGE, white=255)
