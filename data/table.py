"""A table as a data set: one column to predict from the others."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.data import cells, features
from lockstep.data.dataset import Categorical, Column, DataSet, Numeric, Split, Target
from lockstep.data.sentences import Sentences
from lockstep.data.sheet import Sheet, read_sheet
from lockstep.data.splitting import Holdout

log = logging.getLogger("lockstep.data")

MAX_FEATURES = 100_000
_FEW = 20  # whole numbers with up to this many values are classes
_SHOWN = 12


@dataclass(frozen=True)
class Roles:
    """What the user says of the columns."""

    target: str
    task: Literal["auto", "classification", "regression"] = "auto"
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    group: str | None = None


def table(
    path: Path, test_path: Path | None, roles: Roles, holdout: Holdout, sentences: Sentences | None = None
) -> DataSet:
    """With `sentences`, the columns to predict from are texts."""
    target, named = roles.target, [roles.target, *filter(None, [roles.group])]
    sheet = read_sheet(path, [*named, *roles.ignore, *roles.categorical], lambda n: n in named or n not in roles.ignore)
    names = [name for name in sheet.cells if name not in named]
    if not names:
        raise UserError(f"{path} has no column to predict {target!r} from. Check its separator and data.ignore.")
    if sentences and len(names) > 2:
        raise UserError(
            f"A sequence classifier reads one text or a pair, and {path} has the columns {', '.join(names[:_SHOWN])}. "
            "Leave out the others with data.ignore."
        )
    sheets = {"train": sheet}
    if test_path:
        sheets["test"] = read_sheet(test_path, [target, *names], {target, *names}.__contains__)

    may_be_numbers = [] if sentences else [name for name in names if name not in roles.categorical]
    numeric = [name for name in may_be_numbers if cells.is_numeric(sheet.cells[name])]
    may_regress = roles.task == "auto" and target not in roles.categorical and cells.is_numeric(sheet.cells[target])
    if may_regress or roles.task == "regression":
        numeric.append(target)
    advice = "Correct it, or add the column to data.categorical or data.ignore."
    numbers = {split: cells.numbers(of, numeric, advice) for split, of in sheets.items()}
    regression = roles.task == "regression" or (may_regress and _is_quantity(numbers["train"][target]))
    classes = () if regression else _classes(sheet, roles)
    labels = torch.cat([_labels(of, target, classes, numbers[split]) for split, of in sheets.items()])

    sizes = {split: len(of.cells) for split, of in sheets.items()}
    samples = holdout.assign(labels, sizes, _groups(sheet, roles.group) if roles.group else None)
    quantity = Target.fit(target, labels[samples["train"]]) if regression else None
    labels = quantity.labels(labels) if quantity else labels
    if sentences:
        texts = {name: [text for of in sheets.values() for text in of.cells[name]] for name in names}
        log.info(f"table      {'regression' if quantity else 'classification'} of {target}, from {' and '.join(names)}")
        return replace(sentences.data_set(texts, labels, samples), classes=classes, target=quantity)

    training = samples["train"].numpy()
    columns = tuple(features.fit(name, numbers["train"].get(name, sheet.cells[name]).take(training)) for name in names)
    encoded = {split: features.encode(columns, of, numbers[split]) for split, of in sheets.items()}
    if (width := encoded["train"].width) > MAX_FEATURES:
        raise UserError(f"{path} gives {width:,} features, and the limit is {MAX_FEATURES:,}. Use data.ignore.")
    splits = {
        name: Split(encoded[name] if name in encoded and name != "train" else encoded["train"].subset(of), labels[of])
        for name, of in samples.items()
    }
    digest = hashlib.sha256()
    for of in encoded.values():
        digest.update(of.values.numpy().data)
        digest.update(of.positions.numpy().data)
    _summarize(columns, target, classes, width)
    return DataSet(
        splits["train"],
        splits["test"],
        classes,
        val=splits.get("val"),
        target=quantity,
        columns=columns,
        digest=digest.digest(),
    )


def _is_quantity(values: np.ndarray) -> bool:
    distinct = np.unique(values[~np.isnan(values)])
    return len(distinct) > _FEW or bool((distinct % 1).any())


def _classes(sheet: Sheet, roles: Roles) -> tuple[str, ...]:
    column = sheet.cells[roles.target]
    if (missing := (column if roles.target in roles.categorical else cells.blanked(column)) == "").any():
        problem = "is no label. Fill it in or remove the row. If it is a class, add the column to data.categorical."
        raise sheet.fault(roles.target, missing, problem)
    if column.nunique() > features.MAX_CATEGORIES:
        raise UserError(f"Column {roles.target!r} has over {features.MAX_CATEGORIES:,} classes. Check data.target.")
    classes = tuple(cells.categories(column, roles.target, features.MAX_CATEGORIES))
    if len(classes) < 2:
        raise UserError(f"Column {roles.target!r} of {sheet.path} is {classes[0]!r} throughout. Check data.target.")
    if len({name.casefold() for name in classes}) < len(classes):
        log.warning(f"Column {roles.target!r} has classes that differ only in letter case. They are kept apart.")
    return classes


def _labels(sheet: Sheet, target: str, classes: Sequence[str], numbers: Mapping[str, np.ndarray]) -> Tensor:
    labels = cells.codes(sheet.cells[target], classes) if classes else numbers[target]
    if (wrong := labels < 0 if classes else np.isnan(labels)).any():
        problem = "is not a class of the training file" if classes else "is no label"
        raise sheet.fault(target, wrong, f"{problem}. Correct it or remove the row.")
    return torch.from_numpy(labels)


def _groups(sheet: Sheet, name: str) -> Tensor:
    if (missing := sheet.cells[name] == "").any():
        raise sheet.fault(name, missing, "is no group. Fill it in or remove the row.")
    return torch.from_numpy(sheet.cells[name].factorize()[0])


def _summarize(columns: Sequence[Column], target: str, classes: Sequence[str], width: int) -> None:
    numeric = [column for column in columns if isinstance(column, Numeric)]
    kinds = {
        "numeric, standardised": [column.name for column in numeric],
        "missing values filled with the mean and flagged": [column.name for column in numeric if column.flag_missing],
        "categorical, one-hot": [f"{c.name} ({len(c.categories)})" for c in columns if isinstance(c, Categorical)],
        f"{len(classes)} classes": classes,
    }
    task = "classification" if classes else "regression"
    log.info(f"table      {task} of {target}, from {len(columns):,} columns as {width:,} features")
    for kind, names in kinds.items():
        if names:
            more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
            log.info(f"           {kind}: {', '.join(names[:_SHOWN])}{more}")
