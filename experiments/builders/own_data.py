"""`data=custom`: a user's Dataset or DataLoader, and the way in which it is read."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler

from lockstep.core.errors import UserError
from lockstep.data.cache import writable
from lockstep.data.custom import from_datasets, is_random
from lockstep.data.dataset import DataSet
from lockstep.data.from_loader import HEAD, from_loaders
from lockstep.data.samples import input_hashes
from lockstep.data.splitting import Holdout
from lockstep.data.vocabulary import Sentences
from lockstep.engines.seeding import generators_preserved
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.base import Target
from lockstep.experiments.schema.data import CustomData
from lockstep.experiments.schema.model import CustomModel
from lockstep.modules.spec import seed_host

_DEFAULT_BATCH_SIZE = 64


def custom_data(config: CustomData, job: Config, root: Path, holdout: Holdout, sentences: Sentences | None) -> DataSet:
    """Data that fits Lockstep's own loader gets it. Any other goes through a DataLoader."""
    legacy = config.preparation == "legacy"
    task = "objective" if job.objective.target and job.task == "auto" else job.task
    if task == "auto" and str(job.loss.target).endswith((".BCELoss", ".binary_cross_entropy")):
        task = "custom"  # the model gives probabilities, which no built-in task scores
    makers = _constructors(config, job, root)
    with _seeded(config.seed):
        given = {split: make() for split, make in makers.items()}
        train = given["train"]
        if not legacy and _split_otherwise(train, given.get("test")):
            with _seeded(config.seed):
                again = makers["test"]()
            given["test"] = given["test"] if _split_otherwise(train, again) else again
        is_live = config.reading != "once"
        if not (isinstance(train, DataLoader) or config.collate or (is_live and _is_stream(makers["train"], train))):
            with _seeded(config.seed):
                redraws = is_live and not isinstance(train, IterableDataset) and is_random(train)
            keeps_scalars = isinstance(job.model, CustomModel) and not legacy
            has_loss = job.loss.target is not None
            return from_datasets(given, root, holdout, task, has_loss, sentences, legacy, redraws, keeps_scalars)

    def loader(split: str, made: Any = None) -> DataLoader[Any]:
        with _seeded(config.seed):
            return _as_loader(makers[split]() if made is None else made, config, job, split == "train")

    loaders = {split: loader(split, made) for split, made in given.items()}
    _check_settings(job, loaders["train"], isinstance(train, DataLoader))
    return from_loaders({split: partial(loader, split) for split in given}, loaders, holdout, task)


def _constructors(config: CustomData, job: Config, root: Path) -> dict[str, Callable[[], Any]]:
    """Of the training set and, if the user's can tell them apart as torchvision's do, of the test set."""
    constructor = import_target("data", config)
    named = inspect.signature(constructor).parameters
    offered: dict[str, Any] = {"download": config.download, "seed": config.seed}
    if config.root or ("root" in named and named["root"].default is inspect.Parameter.empty):
        offered["root"] = root
    if "batch_size" in named and named["batch_size"].default is inspect.Parameter.empty:
        offered["batch_size"] = job.train.batch_size
    may_fetch = config.download and "download" in named and writable(root)

    def construct(train: bool) -> Any:
        try:
            with FileLock(root / ".custom.lock") if may_fetch else nullcontext():
                return constructor(**arguments_for("data", constructor, config, offered | {"train": train}))
        except (OSError, RuntimeError) as error:  # torchvision raises the second for missing files
            raise UserError(f"data._target_={config.target} cannot read its data: {error}") from error

    splits = ("train", "test") if "train" in named and "train" not in (config.model_extra or {}) else ("train",)
    return {split: partial(construct, split == "train") for split in splits}


def _split_otherwise(train: Any, test: Any) -> bool:
    """Whether the two are parts of one data set that overlap, as when each call has made its own `random_split`."""
    ours, theirs = _part_of(train), _part_of(test)
    return bool(ours and theirs and ours[0] == theirs[0] and ours[1] & theirs[1])


def _part_of(given: Any) -> tuple[int, set[int]] | None:
    """The size of the whole and the indices of the part, which a loader or a Dataset of the user's may wrap."""
    if isinstance(given, DataLoader) and isinstance(given.sampler, SubsetRandomSampler):
        given = Subset(given.dataset, given.sampler.indices)
    if isinstance(given, Subset):
        return len(given.dataset), set(map(int, given.indices))  # type: ignore[arg-type]
    inside = [part for part in getattr(given, "__dict__", {}).values() if isinstance(part, Dataset)]
    return _part_of(inside[0]) if len(inside) == 1 else None


def _is_stream(make: Callable[[], Any], dataset: Any) -> bool:
    """Whether an iterable Dataset may have no end, or gives other samples in a second pass."""
    if not isinstance(dataset, IterableDataset):
        return False
    with _seeded(0):
        again = make()
        first = input_hashes(itertools.islice(again, HEAD)).tolist()
        if len(first) == HEAD and not isinstance(dataset, Sized):
            return True
        return sorted(first) != sorted(input_hashes(itertools.islice(again, HEAD)).tolist() or first)


def _as_loader(given: Any, config: CustomData, job: Config, trains: bool) -> DataLoader[Any]:
    if isinstance(given, DataLoader):
        if config.collate:
            raise UserError("data.collate is for a Dataset. Give the DataLoader its collate_fn.")
        return given
    named = Target.model_validate({"_target_": config.collate, "file": None}) if config.collate else None
    collate = import_target("data", named, key="data.collate") if named else None
    shuffle = trains and not isinstance(given, IterableDataset)
    return DataLoader(
        given, job.train.batch_size, shuffle, collate_fn=collate, drop_last=trains and job.train.drop_last
    )


def _check_settings(job: Config, loader: DataLoader[Any], is_users: bool) -> None:
    data, train = job.data, job.train
    is_augmented = data.crop or data.flip or data.mixup or data.shrink_until
    ignored = {
        "data.crop, data.flip, data.mixup or data.shrink_until": is_augmented,
        "train.label_smoothing": train.label_smoothing,
        "train.compile=true": train.compile is True,
        "ensemble.sampling=bootstrap or kfold": job.ensemble.sampling in ("bootstrap", "kfold"),
        "a layout or a vendor's worker": job.layout.used or job.worker,
        "train.drop_last": is_users and train.drop_last and not loader.drop_last,
    }
    if refused := [name for name, is_set in ignored.items() if is_set]:
        raise UserError(f"A DataLoader or a stream gives its batches as they are, without {refused[0]}. Drop that.")
    if train.batch_size not in (_DEFAULT_BATCH_SIZE, loader.batch_size):
        raise UserError(
            f"The DataLoader has its own batch size, so train.batch_size={train.batch_size} would change nothing. "
            "Drop it, or let data._target_ require an argument called batch_size."
        )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the generators while a Dataset is read, so that every rank and a resumed run draw the same samples."""
    with generators_preserved(torch.device("cpu")):
        seed_host(seed)
        yield
