"""The `data` group, and which of its samples each member gets."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from data import cifar, mnist, offline
from data.augment import Augmentation
from data.dataset import DataSet
from data.feed import Feed
from data.sampling import Sampler, Stream
from experiments import schema
from lockstep.randomness import member_seed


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


def build_sampler(config: schema.Config, data: DataSet) -> Sampler:
    folds = config.ensemble.size if config.ensemble.sampling == "kfold" else None
    return Sampler(data.train.size, config.ensemble.sampling == "bootstrap", folds, config.data.seed)


def build_feed(configs: Sequence[schema.Config], data: DataSet, sampler: Sampler) -> Feed:
    first = configs[0]
    shared = first.ensemble.sampling == "shared"
    streams = [
        Stream(member_seed(job.seed, 0 if shared else k), k if sampler.folds else 0, job.train.label_smoothing)
        for job in configs
        for k in job.ensemble.members
    ]
    augmentation = Augmentation(first.data.crop, first.data.flip, first.data.mixup)
    return Feed(data, sampler, streams, first.train.batch_size, augmentation)
