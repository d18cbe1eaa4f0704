"""The `data` group."""

import os
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.data import cifar, mnist, offline
from lockstep.data.dataset import DataSet
from lockstep.data.described import described
from lockstep.data.folder import image_folder
from lockstep.data.generated import Input
from lockstep.data.sentences import Sentences
from lockstep.data.splitting import Holdout
from lockstep.data.vocabulary import Vocabulary
from lockstep.experiments.builders.hugging_face import with_own_labels
from lockstep.experiments.builders.lineage import inherited_hashes
from lockstep.experiments.builders.own_data import custom_data
from lockstep.experiments.builders.texts import build_text
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.data import AnyData, Corpus, Csv, CustomData, Described, Folder, Spirals, Synthetic
from lockstep.experiments.schema.model import Hf


def build_data(job: Config, vocabulary: Vocabulary | None = None) -> DataSet:
    """Load the data set. A text is encoded with `vocabulary`, if a trained model brings one."""
    config = job.data
    task = job.task
    if isinstance(config, Corpus):
        data = build_text(config, job.model, data_root(config.root), vocabulary)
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
        data = described(described_inputs(config), config.seed, config.size, config.test_size)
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
        return custom_data(config, job, root, holdout, sentences)

    from lockstep.data.table import Roles, table  # pandas takes a while to import

    roles = Roles(**{field.name: getattr(config, field.name) for field in fields(Roles)})
    test_path = Path(config.test_path).expanduser() if config.test_path else None
    return table(Path(config.path).expanduser(), test_path, roles, holdout, sentences)


def described_inputs(config: AnyData) -> list[Input]:
    return [Input(**argument.model_dump()) for argument in config.inputs] if isinstance(config, Described) else []


@lru_cache(maxsize=1)  # for the next job of a sweep
def _stored(name: str, root: Path, download: bool) -> DataSet:
    if name.startswith("cifar"):
        return cifar.cifar(int(name.removeprefix("cifar")), root, download)
    return (mnist.mnist if name == "mnist" else mnist.fashion_mnist)(root, download)
