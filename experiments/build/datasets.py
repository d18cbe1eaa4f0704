"""The `data` group."""

import os
from functools import lru_cache
from pathlib import Path

from data import cifar, mnist, offline
from data.dataset import DataSet
from experiments import schema


def build_data(config: schema.Spirals | schema.Synthetic | schema.Images) -> DataSet:
    if isinstance(config, schema.Spirals):
        data = offline.spirals(config.seed, config.size, config.test_size, config.rotations, config.noise)
    elif isinstance(config, schema.Synthetic):
        data = offline.synthetic(config.seed, config.size, config.test_size, config.shape, config.classes)
    elif config.name == "digits":
        data = offline.digits(config.seed)
    else:
        root = Path(config.root or os.environ.get("LOCKSTEP_DATA") or "~/.cache/lockstep").expanduser()
        data = _stored(config.name, root, config.download)
    return data.with_validation(config.val_fraction, config.seed)


@lru_cache(maxsize=1)  # for the next job of a sweep
def _stored(name: str, root: Path, download: bool) -> DataSet:
    if name.startswith("cifar"):
        return cifar.cifar(int(name.removeprefix("cifar")), root, download)
    return (mnist.mnist if name == "mnist" else mnist.fashion_mnist)(root, download)
