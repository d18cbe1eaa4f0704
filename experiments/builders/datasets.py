"""The `data` group: a built-in data set, or the user's files, Dataset or DataLoader."""

import inspect
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler

from lockstep.core.errors import UserError
from lockstep.core.world import World
from lockstep.data import offline, published
from lockstep.data.cache import writable
from lockstep.data.custom import from_datasets, is_random
from lockstep.data.dataset import DataSet
from lockstep.data.from_loader import HEAD, from_loaders
from lockstep.data.images import image_folder
from lockstep.data.offline import Input
from lockstep.data.published import shakespeare
from lockstep.data.samples import input_hashes
from lockstep.data.splitting import Holdout
from lockstep.data.text import Reading, holds_ids, text_data
from lockstep.data.tokens import TextSplitting
from lockstep.data.vocabulary import Sentences, Vocabulary
from lockstep.experiments.builders.modules import with_own_labels
from lockstep.experiments.builders.starting_weights import inherited_hashes
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.base import Target
from lockstep.experiments.schema.data import (
    AnyData,
    Corpus,
    Csv,
    CustomData,
    Described,
    Folder,
    OwnText,
    Spirals,
    Synthetic,
)
from lockstep.experiments.schema.model import AnyModel, CustomModel, Hf
from lockstep.modules.noise import generators_preserved
from lockstep.modules.spec import seed_host


def build_data(job: Config, vocabulary: Vocabulary | None = None, keeps_split: bool = False) -> DataSet:
    """Load the data set. A text is encoded with `vocabulary`, if a trained model brings one.

    If it `keeps_split`, a table is split and prepared as without `data.test_path`, whose rows replace its test split.
    """
    config = job.data
    task = job.task
    if isinstance(config, Corpus):
        data = _text(config, job.model, data_root(config.root), vocabulary)
    elif isinstance(config, Folder | Csv | CustomData):
        data = _own(config, job, keeps_split)
        if config.preparation == "legacy":  # whose folds take single samples
            data = replace(data, lineage=replace(data.lineage, groups=None))
        elif isinstance(job.model, Hf) and data.classes and not data.source:
            data = with_own_labels(data, job.model, may_add=task != "binary")
    else:
        data = _built_in(config)
    if (config.crop or config.flip) and data.custom_labels and data.train.labels.ndim > 2:
        raise UserError(
            f"data.crop and data.flip move an image and not its label, which is shaped "
            f"{list(data.train.labels.shape[1:])} as a mask or a list of boxes is. Turn both off."
        )
    if config.shrink_until and data.custom_labels and data.train.labels.ndim > 2:
        raise UserError("data.shrink_until resizes an image and not its mask or its boxes. Set it to 0.")
    data = replace(data, whole_batches=job.objective.target is not None)
    if task == "binary" and len(data.classes) == 2:
        return replace(data, binary=True)
    if task not in ("auto", data.task) and not (task == "custom" and data.source):
        has = f"{len(data.classes)} classes" if data.classes else f"labels for task={data.task}"
        fix = (
            "Set data.task=classification, or task=auto" if isinstance(config, Csv) and data.target else "Set task=auto"
        )
        raise UserError(f"task={task} does not fit data={config.name}, which has {has}. {fix}.")
    return data


def check_same_data(config: Config, data: DataSet, world: World) -> None:
    """Each rank reads all the data for itself, and on several nodes perhaps from a copy of its own."""

    def differs(own: DataSet) -> bool:
        return len(set(world.gather(own.fingerprint))) > 1

    if world.size == 1 or not differs(data):
        return
    # A Dataset that draws from a generator of its own never gives the same inputs twice, so only its labels can tell.
    is_noisy = not data.source and build_data(config).digest != data.digest
    if not all(world.gather(is_noisy)) or differs(replace(data, digest=b"")):
        raise UserError(
            "The ranks read different data. Give each the same, and all of it, since Lockstep divides every batch."
        )


def _built_in(config: AnyData) -> DataSet:
    if isinstance(config, Spirals):
        data = offline.spirals(config.seed, config.size, config.test_size, config.rotations, config.noise)
    elif isinstance(config, Synthetic):
        data = offline.synthetic(config.seed, config.size, config.test_size, config.shape, config.classes)
    elif isinstance(config, Described):
        data = offline.described(
            [Input(**each.model_dump()) for each in config.inputs], config.seed, config.size, config.test_size
        )
    elif config.name == "digits":
        data = offline.digits(config.seed)
    else:
        data = _stored(config.name, data_root(config.root), config.download)
    return data.with_validation(config.val_fraction, config.seed)


def data_root(root: str | None) -> Path:
    return Path(root or os.environ.get("LOCKSTEP_DATA") or "~/.cache/lockstep").expanduser()


def _own(config: Folder | Csv | CustomData, job: Config, keeps_split: bool) -> DataSet:
    root = data_root(config.root)
    legacy = config.preparation == "legacy"
    finds_copies = config.duplicates == "auto" and not legacy
    holdout = Holdout(config.seed, config.val_fraction, config.test_fraction, finds_copies, inherited_hashes(job))
    sentences = Sentences(job.model.name, job.model.max_length) if isinstance(job.model, Hf) else None
    if isinstance(config, Folder):
        return image_folder(Path(config.path).expanduser(), config.shape, root, holdout, legacy)
    if isinstance(config, CustomData):
        data = _custom(config, job, root, holdout, sentences)
        if isinstance(job.model, Hf) and data.task == "language":  # so that prompts and samples are text
            with suppress(UserError):
                vocabulary = Vocabulary.of_tokenizer(job.model.name)
                return replace(data, vocabulary=vocabulary if legacy else vocabulary.with_start())
        return data
    from lockstep.data.table import Roles, table  # pandas takes a while to import

    roles = Roles(**{field.name: getattr(config, field.name) for field in fields(Roles)})
    path = Path(config.path).expanduser()
    test_path = Path(config.test_path).expanduser() if config.test_path else None
    if test_path and keeps_split:
        with quietly():
            rows = table(path, None, roles, holdout, sentences).lineage.samples
        settled = {name: torch.from_numpy(of) for name, of in rows.items() if name != "test"}
        holdout = Holdout(finds_copies=config.duplicates == "auto", inherited=holdout.inherited, settled=settled)
    return table(path, test_path, roles, holdout, sentences)


@contextmanager
def quietly() -> Iterator[None]:
    """Around building something a second time, of which the user has no need to hear again."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@lru_cache(maxsize=1)  # for the next job of a sweep
def _stored(name: str, root: Path, download: bool) -> DataSet:
    if name.startswith("cifar"):
        return published.cifar(int(name.removeprefix("cifar")), root, download)
    return (published.mnist if name == "mnist" else published.fashion_mnist)(root, download)


def _text(config: Corpus, model: AnyModel, root: Path, trained: Vocabulary | None) -> DataSet:
    """`trained` is the vocabulary of a model that is only to be scored, on a text that it need not have met."""
    legacy = config.preparation == "legacy"
    vocabulary = trained or _vocabulary(config, model)
    if vocabulary and not (trained or legacy):
        vocabulary = vocabulary.with_start()
    if not isinstance(config, OwnText):
        splitting = TextSplitting(config.context, config.val_fraction, None, config.train_tokens)
        return text_data(shakespeare(root, config.download), None, root, splitting, vocabulary)
    path = Path(config.path).expanduser()
    test_path = Path(config.test_path).expanduser() if config.test_path else None
    finds_copies = config.duplicates == "auto" and not legacy and not (trained and test_path == path)
    splitting = TextSplitting(
        config.context, config.val_fraction, config.test_fraction, config.train_tokens, finds_copies and not trained
    )
    reading = Reading(None if legacy else config.field, has_headers=not legacy, drops_copies=finds_copies)
    return text_data(path, test_path, root, splitting, vocabulary, config.dtype, reading)


def _vocabulary(config: Corpus, model: AnyModel) -> Vocabulary | None:
    """Load the tokenizer that the config asks for. None if the vocabulary follows from the data."""
    if config.tokenizer not in ("auto", "characters"):
        return Vocabulary.of_tokenizer(config.tokenizer)
    if config.tokenizer == "characters" or not isinstance(model, Hf):
        return None
    try:
        return Vocabulary.of_tokenizer(model.name)
    except UserError:
        if isinstance(config, OwnText) and holds_ids(Path(config.path).expanduser()):
            return None  # only a sample of text would need it
        raise


def _custom(config: CustomData, job: Config, root: Path, holdout: Holdout, sentences: Sentences | None) -> DataSet:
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


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the generators while a Dataset is read, so that every rank and a resumed run draw the same samples."""
    with generators_preserved(torch.device("cpu")):
        seed_host(seed)
        yield
