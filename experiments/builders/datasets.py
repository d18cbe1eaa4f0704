"""The `data` group."""

import os
from contextlib import suppress
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.data import offline, published
from lockstep.data.dataset import DataSet
from lockstep.data.images import image_folder
from lockstep.data.offline import Input
from lockstep.data.published import shakespeare
from lockstep.data.splitting import Holdout
from lockstep.data.text import Reading, holds_ids, text_data
from lockstep.data.tokens import TextSplitting
from lockstep.data.vocabulary import Sentences, Vocabulary
from lockstep.experiments.builders.lineage import inherited_hashes
from lockstep.experiments.builders.modules import with_own_labels
from lockstep.experiments.builders.own_data import custom_data
from lockstep.experiments.schema import Config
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
from lockstep.experiments.schema.model import AnyModel, Hf


def build_data(job: Config, vocabulary: Vocabulary | None = None) -> DataSet:
    """Load the data set. A text is encoded with `vocabulary`, if a trained model brings one."""
    config = job.data
    task = job.task
    if isinstance(config, Corpus):
        data = _text(config, job.model, data_root(config.root), vocabulary)
    elif isinstance(config, Folder | Csv | CustomData):
        data = _own(config, job)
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


def _own(config: Folder | Csv | CustomData, job: Config) -> DataSet:
    root = data_root(config.root)
    legacy = config.preparation == "legacy"
    finds_copies = config.duplicates == "auto" and not legacy
    holdout = Holdout(config.seed, config.val_fraction, config.test_fraction, finds_copies, inherited_hashes(job))
    sentences = Sentences(job.model.name, job.model.max_length) if isinstance(job.model, Hf) else None
    if isinstance(config, Folder):
        return image_folder(Path(config.path).expanduser(), config.shape, root, holdout, legacy)
    if isinstance(config, CustomData):
        data = custom_data(config, job, root, holdout, sentences)
        if isinstance(job.model, Hf) and data.task == "language":  # so that prompts and samples are text
            with suppress(UserError):
                vocabulary = Vocabulary.of_tokenizer(job.model.name)
                return replace(data, vocabulary=vocabulary if legacy else vocabulary.with_start())
        return data
    from lockstep.data.table import Roles, table  # pandas takes a while to import

    roles = Roles(**{field.name: getattr(config, field.name) for field in fields(Roles)})
    test_path = Path(config.test_path).expanduser() if config.test_path else None
    return table(Path(config.path).expanduser(), test_path, roles, holdout, sentences)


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
