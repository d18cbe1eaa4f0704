"""The `data` group, and which of its samples each member gets."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from data import cifar, mnist, offline
from data.augment import Augmentation
from data.dataset import DataSet
from data.described import described
from data.feed import Feed
from data.sampling import Sampler, Stream
from experiments.schema import Config
from experiments.schema.data import AnyData, Described, Spirals, Synthetic
from lockstep.parity.inputs import Input
from lockstep.randomness import member_seed
from lockstep.world import World


def build_data(config: AnyData) -> DataSet:
    if isinstance(config, Spirals):
        data = offline.spirals(config.seed, config.size, config.test_size, config.rotations, config.noise)
    elif isinstance(config, Synthetic):
        data = offline.synthetic(config.seed, config.size, config.test_size, config.shape, config.classes)
    elif isinstance(config, Described):
        data = described(described_inputs(config), config.seed, config.size, config.test_size)
    elif config.name == "digits":
        data = offline.digits(config.seed)
    else:
        root = Path(config.root or os.environ.get("LOCKSTEP_DATA") or "~/.cache/lockstep").expanduser()
        data = _stored(config.name, root, config.download)
    return data.with_validation(config.val_fraction, config.seed)


def described_inputs(config: AnyData) -> list[Input]:
    return [Input(**argument.model_dump()) for argument in config.inputs] if isinstance(config, Described) else []


@lru_cache(maxsize=1)  # for the next job of a sweep
def _stored(name: str, root: Path, download: bool) -> DataSet:
    if name.startswith("cifar"):
        return cifar.cifar(int(name.removeprefix("cifar")), root, download)
    return (mnist.mnist if name == "mnist" else mnist.fashion_mnist)(root, download)


def build_sampler(config: Config, data: DataSet) -> Sampler:
    folds = config.ensemble.size if config.ensemble.sampling == "kfold" else None
    return Sampler(data.train.size, config.ensemble.sampling == "bootstrap", folds, config.data.seed)


def build_feed(configs: Sequence[Config], data: DataSet, sampler: Sampler, world: World) -> Feed:
    first = configs[0]
    shared = first.ensemble.sampling == "shared"
    streams = [
        Stream(member_seed(job.seed, 0 if shared else k), k if sampler.folds else 0, job.train.label_smoothing)
        for job in configs
        for k in job.ensemble.members
    ]
    augmentation = Augmentation(first.data.crop, first.data.flip, first.data.mixup)
    batch_size = first.train.batch_size * first.layout.iterations
    return Feed(data, sampler, streams, batch_size, augmentation, world, whole_batches=first.layout.used)
