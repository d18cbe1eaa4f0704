"""A table as a data set: one column to predict from the others."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lockstep.core.errors import UserError, some
from lockstep.core.randomness import bits
from lockstep.data import cells, features
from lockstep.data.dataset import Categorical, Clipping, Column, DataSet, Numeric, RegressionTarget, Split
from lockstep.data.sheet import NO_HEADER, Sheet, read_sheet
from lockstep.data.splitting import Contents, Holdout, text_hashes
from lockstep.data.vocabulary import Sentences

log = logging.getLogger("lockstep.data")

MAX_FEATURES = 100_000
_SHOWN = 12
_SKIP = "Fill it in, or leave out such rows with data.skip_unlabelled=true."


@dataclass(frozen=True)
class Roles:
    """What the user says of the columns. conf/data/csv.yaml has the meanings."""

    target: str
    task: Literal["auto", "classification", "regression"] = "auto"
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    group: str | None = None
    header: bool | Sequence[str] = True
    skip_unlabelled: bool = False
    ids: str = "auto"
    dates: str = "auto"
    scaling: str = "auto"
    preparation: str = "auto"


def table(
    path: Path, test_path: Path | None, roles: Roles, holdout: Holdout, sentences: Sentences | None = None
) -> DataSet:
    """Read, split and encode a table. With `sentences`, the columns to predict from are texts."""
    target = roles.target
    legacy = roles.preparation == "legacy"
    named = [roles.target, *filter(None, [roles.group])]
    needed = [*named, *roles.ignore, *roles.categorical]
    sheet = read_sheet(path, needed, lambda name: name in named or name not in roles.ignore, roles.header)
    if roles.header is True and (sheet.cells[target] == target).any():
        log.warning(f"{path} has {target!r} as a value of the column of that name. {NO_HEADER}")
    names = [name for name in sheet.cells if name not in named]
    if not names:
        raise UserError(f"{path} has no column to predict {target!r} from. Check its separator and data.ignore.")
    if sentences and len(names) > 2:
        raise UserError(
            f"A sequence classifier reads one text or a pair, and {path} has the columns {some(names, _SHOWN)}. "
            "Leave out the others with data.ignore."
        )
    whole = sheet
    sheet = _labelled(sheet, roles)
    undecided = [] if sentences else [name for name in names if name not in roles.categorical]
    kinds = {name: _kind(sheet.cells[name], roles.dates != "none", legacy) for name in undecided}
    ids = [name for name in kinds if roles.ids == "auto" and cells.is_id(whole.cells[name], name, kinds[name])]
    names = [name for name in names if name not in ids] or names
    sheets = {"train": sheet}
    if test_path:
        wanted = {target, *names, *(sheet.cells if roles.header is True else ())}  # with any ids and groups
        test = read_sheet(test_path, [target, *names], wanted.__contains__, sheet.header or roles.header)
        sheets["test"] = _labelled(test, roles)
    if not legacy:
        words = [name for name in names if kinds.get(name) in ("text", "code")]
        _unify_case(sheets, words + [target] * (target not in roles.categorical))

    numeric = [name for name in names if kinds.get(name) == "number"]
    dates = {name: cells.date_order(sheet, name, roles.dates) for name in names if kinds.get(name) == "date"}
    is_undecided = roles.task == "auto" and target not in roles.categorical
    may_regress = is_undecided and _kind(sheet.cells[target], False, legacy) == "number"
    if may_regress or roles.task == "regression":
        numeric.append(target)
    advice = "Correct it, or add the column to data.categorical or data.ignore."
    first_year = None if legacy else cells.FIRST_YEAR
    numbers = {split: cells.numbers(of, numeric, dates, first_year, advice) for split, of in sheets.items()}
    regression = roles.task == "regression" or (may_regress and _is_quantity(numbers["train"][target]))
    classes = () if regression else _classes(sheet, roles)
    labels = torch.cat([_labels(of, target, classes, numbers[split]) for split, of in sheets.items()])

    sizes = {split: len(of.cells) for split, of in sheets.items()}
    texts = {name: [text for of in sheets.values() for text in of.cells[name]] for name in names if sentences}
    contents = Contents.of_texts([*texts.values()]) if sentences else _contents(names, sheets, numbers)
    if roles.ids == "auto" and not (roles.group or legacy):
        _check_ids(sheets, [name for name in kinds if kinds[name] != "date"], labels, contents, holdout.val > 0)
    if shared_ids := [name for name in ids if name not in names and all(name in of.cells for of in sheets.values())]:
        contents = replace(contents, identified=_contents([*names, *shared_ids], sheets, numbers))
    groups = None
    if roles.group:
        groups, of_groups = _groups(sheets, roles.group)
        contents = replace(contents, names=(of_groups,))
    samples, lineage = holdout.assign(labels, sizes, contents, groups)
    quantity = RegressionTarget.fit(target, labels[samples["train"]]) if regression else None
    labels = quantity.labels(labels) if quantity else labels
    task = "classification" if classes else "regression"
    data_set = partial(DataSet, classes=classes, target=quantity, header=sheet.header, lineage=lineage)
    splits: dict[str, Any]
    if sentences:
        log.info(f"table      {task} of {target}, from {' and '.join(names)}")
        inputs = sentences.encode(list(texts.values()))
        sentences.tell_cuts()
        splits = {name: Split(*Split(inputs, labels).take(rows)) for name, rows in samples.items()}
        return data_set(
            **splits,
            digest=hashlib.sha256(inputs["input_ids"].numpy().data).digest(),
            keeps_dtypes=True,
            vocabulary=sentences.vocabulary,
            largest_id=int(inputs["input_ids"].max()),
            text_columns=tuple(texts),
        )

    training = samples["train"].numpy()
    robust = roles.scaling == "auto"
    values = {name: numbers["train"].get(name, sheet.cells[name]).take(training) for name in names}
    columns = tuple(features.fit(name, values[name], dates.get(name), first_year, robust) for name in names)
    encoded = {split: features.encode(columns, of, numbers[split]) for split, of in sheets.items()}
    if (width := encoded["train"].width) > MAX_FEATURES:
        raise UserError(f"{path} gives {width:,} features, and the limit is {MAX_FEATURES:,}. Use data.ignore.")
    digest = hashlib.sha256()
    for of in encoded.values():
        digest.update(of.values.numpy().data)
        digest.update(of.positions.numpy().data)
    followed = labels.numpy()[training] if regression and not legacy else None
    clipping = features.fit_clipping(columns, encoded["train"].subset(samples["train"]), followed) if robust else None
    if clipping:
        encoded = {split: of.clipped(clipping) for split, of in encoded.items()}
    own = {name: of for name, of in samples.items() if name != "test" or not test_path}
    splits = {name: Split(encoded["train"].subset(of), labels[of]) for name, of in own.items()}
    if test_path:
        splits["test"] = Split(encoded["test"].subset(samples["test"] - sizes["train"]), labels[samples["test"]])
    log.info(f"table      {task} of {target}, from {len(columns):,} columns as {width:,} features")
    _summarize(columns, kinds, classes, clipping)
    return data_set(**splits, columns=columns, clipping=clipping, digest=digest.digest())


def _kind(column: pd.Series, dates: bool, legacy: bool) -> cells.ColumnKind:
    kind = cells.kind(column, dates)
    return "number" if kind == "text" and not legacy and cells.has_units(column) else kind


def _unify_case(sheets: Mapping[str, Sheet], names: Sequence[str]) -> None:
    for name in names:
        usual = cells.usual_spellings(sheets["train"].cells[name])
        for sheet in sheets.values():
            sheet.cells[name] = cells.respelled(sheet.cells[name], usual)


def _contents(
    names: Sequence[str], sheets: Mapping[str, Sheet], numbers: Mapping[str, Mapping[str, np.ndarray]]
) -> Contents:
    """The rows by what their cells mean, which is the same however a file is saved or split."""

    def column(split: str, name: str) -> np.ndarray:
        if name in numbers[split]:
            return np.nan_to_num(numbers[split][name] + 0.0, nan=np.inf).view(np.uint64)  # -0.0 + 0.0 is 0.0
        return cells.hashes(sheets[split].cells[name])

    return Contents.of_columns([np.concatenate([column(split, name) for split in sheets]) for name in names])


def _check_ids(
    sheets: Mapping[str, Sheet], names: Sequence[str], labels: Tensor, contents: Contents, validates: bool
) -> None:
    """Refuse to divide the rows of one patient, say, among the splits, if they tell each other's label."""
    sheet = sheets["train"]
    distinct = np.unique(contents.hashes[: len(sheet.cells)], return_index=True)[1]  # copies stay together anyway
    for name in names:
        if cells.gives_label_away(sheet.cells[name].take(distinct), name, labels.numpy()[distinct]):
            tested = sheets["test"].cells.get(name) if "test" in sheets else sheet.cells[name]
            if validates or (tested is not None and tested.isin(sheet.cells[name]).any()):
                raise UserError(
                    f"Rows of {sheet.path} with the same {name} have much the same label, so a model could score by "
                    f"recognising them. To score it on new ones, add data.group={name}. If it will meet the same ones "
                    "again, add data.ids=keep."
                )


def _labelled(sheet: Sheet, roles: Roles) -> Sheet:
    if not roles.skip_unlabelled:
        return sheet
    column = sheet.cells[roles.target]
    missing = np.array(column == "", bool) if roles.target in roles.categorical else cells.missing(column)
    if missing.all():
        raise UserError(f"No row of {sheet.path} has a label in column {roles.target!r}. Check data.target.")
    log.info(f"           {sheet.path}: {missing.sum():,} of {len(missing):,} rows have no label, and are left out")
    return replace(sheet, cells=sheet.cells[~missing])


def _is_quantity(values: np.ndarray) -> bool:
    distinct = np.unique(values[~np.isnan(values)])
    return len(distinct) > cells.FEW or bool((distinct % 1).any())


def _classes(sheet: Sheet, roles: Roles) -> tuple[str, ...]:
    column = sheet.cells[roles.target]
    if (missing := (column if roles.target in roles.categorical else cells.blanked(column)) == "").any():
        problem = f"is no label. {_SKIP} If it is a class, add the column to data.categorical."
        raise sheet.fault(roles.target, missing, problem)
    if column.nunique() > features.MAX_CATEGORIES:
        raise UserError(f"Column {roles.target!r} has over {features.MAX_CATEGORIES:,} classes. Check data.target.")
    classes = tuple(cells.categories(column, roles.target, features.MAX_CATEGORIES))
    if len(classes) < 2:
        raise UserError(f"Column {roles.target!r} of {sheet.path} is {classes[0]!r} throughout. Check data.target.")
    is_settled = roles.target in roles.categorical or roles.preparation == "legacy"
    if len({name.casefold() for name in classes}) < len(classes) and not is_settled:
        raise UserError(
            f"Column {roles.target!r} has classes that differ only in letter case: {some(classes, _SHOWN)}. "
            "Correct them or, to keep them apart, add the column to data.categorical."
        )
    return classes


def _labels(sheet: Sheet, target: str, classes: Sequence[str], numbers: Mapping[str, np.ndarray]) -> Tensor:
    labels = cells.codes(sheet.cells[target], classes) if classes else numbers[target]
    if (wrong := labels < 0 if classes else np.isnan(labels)).any():
        if classes and not cells.missing(sheet.cells[target])[wrong.argmax()]:
            raise sheet.fault(target, wrong, "is not a class of the training file. Correct it or remove the row.")
        raise sheet.fault(target, wrong, f"is no label. {_SKIP}")
    return torch.from_numpy(labels)


def _groups(sheets: Mapping[str, Sheet], name: str) -> tuple[Tensor, np.ndarray]:
    """The number and the hash of each row's group. Where a test file names none, a row is a group of its own."""
    if (missing := sheets["train"].cells[name] == "").any():
        raise sheets["train"].fault(name, missing, "is no group. Fill it in or remove the row.")
    named = pd.concat([sheet.cells.reindex(columns=[name])[name] for sheet in sheets.values()])
    groups, values = named.mask(named == "").factorize()
    hashes = bits(text_hashes([name]), cells.hashes(values.to_series()))[groups]
    return torch.from_numpy(np.where(groups < 0, np.arange(len(groups)), groups)), np.where(groups < 0, 0, hashes)


def _summarize(
    columns: Sequence[Column], kinds: Mapping[str, str], classes: Sequence[str], clipping: Clipping | None
) -> None:
    numeric = [c for c in columns if isinstance(c, Numeric)]
    kept = {column.name for column in columns}
    clipped = ""
    followed = []
    if clipping:
        tails = dict(clipping.tails or ())
        followed = [c.name for c, position in zip(numeric, clipping.features, strict=True) if position in tails]
        clipped = f", clipped{' and halved' * (clipping.scale < 1)} (unless data.scaling=standard)"
    lines = {
        "identifiers, left out (unless data.ids=keep)": [name for name in kinds if name not in kept],
        f"numeric, standardised{clipped}": [column.name for column in numeric],
        "clipped only beyond their tails, which the target follows": followed,
        "dates, as days since 1970": [f"{c.name} ({c.dates})".removesuffix(" (auto)") for c in numeric if c.dates],
        "missing values filled with the mean and flagged": [column.name for column in numeric if column.flag_missing],
        "not all numbers, so taken as categories": [name for name in kinds if kinds[name] == "code"],
        "categorical, one-hot": [f"{c.name} ({len(c.categories)})" for c in columns if isinstance(c, Categorical)],
        f"{len(classes)} classes": classes,
    }
    for kind, names in lines.items():
        if names:
            rest = " (all are in the run's data.json)" if len(names) > _SHOWN else ""
            log.info(f"           {kind}: {some(names, _SHOWN)}{rest}")
