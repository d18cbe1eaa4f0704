"""A table's columns as a model's inputs: fitted on the training rows, and applied by name to any others."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lockstep.core.containers import upload
from lockstep.core.errors import some
from lockstep.data import cells
from lockstep.data.dataset import Categorical, Clipping, Column, Numeric, moments
from lockstep.data.sheet import Sheet

log = logging.getLogger("lockstep.data")

MAX_CATEGORIES = 10_000
_LIMIT = 3.0  # standard deviations
_ORDINARY_ROWS = 0.99
_BEYOND_THE_TAIL = 3  # times the furthest training value
_TAILS_MATTER = 0.05  # if they explain this share of the labels' variance, or half of what clipped values leave


@dataclass(frozen=True)
class Features:
    """Rows that are expanded as they are taken, so that a category costs one number a row however many there are."""

    values: Tensor  # [rows, entries]
    positions: Tensor  # of each entry among the features
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.values), self.width

    def index_select(self, dim: int, index: Tensor, /) -> Tensor:
        rows = self.subset(upload(index, self.values.device))
        return rows.values.new_zeros(rows.shape).scatter_(1, rows.positions.long(), rows.values)

    def subset(self, index: Tensor) -> "Features":
        return replace(self, values=self.values[index], positions=self.positions[index])

    def clipped(self, clipping: Clipping) -> "Features":
        return replace(self, values=clipping.apply(self.values, clipping.limits(self.width)[self.positions[0]]))

    def to(self, device: torch.device, /) -> "Features":
        return replace(self, values=self.values.to(device), positions=self.positions.to(device))


def fit(name: str, values: np.ndarray | pd.Series, dates: str | None, first_year: int | None, robust: bool) -> Column:
    """Fit a column to the training rows, which come as an array of numbers or as a series of categories."""
    if isinstance(values, np.ndarray):
        missing = np.isnan(values)
        known = _without_wild(values[~missing]) if robust else values[~missing]
        mean, std = moments(torch.from_numpy(known))
        return Numeric(name, mean, std, bool(missing.any()), dates, first_year if dates else None)
    return Categorical(name, cells.categories(cells.blanked(values), name, MAX_CATEGORIES))


def _without_wild(values: np.ndarray) -> np.ndarray:
    """Drop extreme outliers, such as a code of 999999, which would inflate the standard deviation."""
    distinct = np.unique(values)
    if len(distinct) <= 10:
        return values
    outer = 1 + len(distinct) // 100
    low, high = distinct[outer], distinct[-1 - outer]
    return values[abs(values - values.clip(low, high)) <= 3 * (high - low)]


def fit_clipping(columns: Sequence[Column], rows: Features, labels: np.ndarray | None) -> Clipping | None:
    """Fit the limits on a table's numbers. Beside categories they are halved, to the deviation of a fair 0 or 1.

    A column keeps its tail if a regression's `labels` follow it there.
    """
    entries = []
    entry = 0
    for column in columns:
        entries += [entry] * isinstance(column, Numeric)
        entry += 2 if isinstance(column, Numeric) and column.flag_missing else 1
    if not entries:
        return None
    values = rows.values.numpy()
    positions = rows.positions[0].tolist()
    limits = {} if labels is None else _wide_limits({entry: values[:, entry] for entry in entries}, labels)
    tails = [(positions[entry], limit) for entry, limit in limits.items()]
    ordinary = values[:, [entry for entry in entries if entry not in limits]]
    norms = np.linalg.norm(ordinary.clip(-_LIMIT, _LIMIT).astype(float), axis=1)
    norm = max(_LIMIT, round(float(np.quantile(norms, _ORDINARY_ROWS)), 2))
    scale = 1.0 if len(entries) == len(columns) else 0.5
    return Clipping([positions[entry] for entry in entries], _LIMIT, norm, scale, tails or None)


def _wide_limits(columns: Mapping[int, np.ndarray], labels: np.ndarray) -> dict[int, float]:
    """Find the columns of which the usual limit would cut off much that the labels follow, and limits for those."""
    limits = {}
    bodies, tails = [], []
    for entry, values in columns.items():
        if (furthest := float(abs(_without_wild(values)).max())) > _LIMIT:
            limit = round(_BEYOND_THE_TAIL * furthest, 2)
            body = values.clip(-_LIMIT, _LIMIT)
            tail = values.clip(-limit, limit) - body
            (_, before), (slopes, after) = _regression(labels, [body]), _regression(labels, [body, tail])
            if slopes[0] * slopes[1] > 0 and len(labels) * (before - after) > 3**2 * before:  # three standard errors
                limits[entry] = limit
                bodies.append(body)
                tails.append(tail)
    (_, before), (_, after) = _regression(labels, bodies), _regression(labels, bodies + tails)
    return limits if before - after > min(_TAILS_MATTER, before / 2) else {}


def _regression(labels: np.ndarray, columns: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
    """The slopes of a least-squares fit, and its mean squared error."""
    design = np.stack([*columns, np.ones(len(labels))], 1)
    slopes = np.linalg.lstsq(design, labels, rcond=None)[0]
    return slopes, float(np.square(labels - design @ slopes).mean())


def warn_of_clipping(
    columns: Sequence[Column], sheet: Sheet, numbers: Mapping[str, np.ndarray], clipping: Clipping
) -> None:
    numeric = [column for column in columns if isinstance(column, Numeric)]
    tails = dict(clipping.tails or ())
    limits = {c.name: tails.get(at, clipping.limit) for c, at in zip(numeric, clipping.features, strict=True)}
    scores = {c.name: np.nan_to_num(abs(numbers[c.name] - c.mean) / c.std) for c in numeric}
    if clipped := [score > limits[name] for name, score in scores.items() if (score > limits[name]).any()]:
        name = max(scores, key=lambda name: scores[name].max() / limits[name])
        worst = scores[name].max()
        problem = f"is {worst:.3g} standard deviations from the mean, and is taken as {limits[name]:g}."
        log.warning(f"{sheet.fault(name, scores[name] == worst, problem)} {_inputs(np.any(clipped, axis=0))}")


def _inputs(marked: np.ndarray) -> str:
    """Name rows as `predict` numbers them, which leaves out the header and blank lines."""
    return f"Inputs with such cells, counted without the header: {some(map(str, marked.nonzero()[0] + 1), 20)}."


def encode(columns: Sequence[Column], sheet: Sheet, numbers: Mapping[str, np.ndarray]) -> Features:
    """The features of each row, column after column. `numbers` has the sheet's numeric columns."""
    entries: list[tuple[np.ndarray, np.ndarray | int]] = []
    width = 0
    for column in columns:
        if isinstance(column, Numeric):
            unseen = np.isnan(numbers[column.name])
            entries.append((np.where(unseen, 0, (numbers[column.name] - column.mean) / column.std), width))
            width += 1
            if column.flag_missing:
                entries.append((unseen, width))
                width += 1
                continue
        else:
            codes = cells.codes(cells.blanked(sheet.cells[column.name]), column.categories)
            unseen = codes < 0
            entries.append((~unseen, width + codes.clip(min=0)))
            width += len(column.categories)
        if unseen.any():
            taken = "the mean" if isinstance(column, Numeric) else "none of the categories"
            problem = f"was not seen in training, and is taken as {taken}. {_inputs(unseen)}"
            log.warning(str(sheet.fault(column.name, unseen, problem)))

    shape = len(sheet.cells), len(entries)
    values = np.empty(shape, np.float32)
    positions = np.empty(shape, np.int32)
    for entry, (value, position) in enumerate(entries):
        with np.errstate(over="ignore"):  # such a value is clipped, or its answer is not finite and is refused
            values[:, entry] = value
            positions[:, entry] = position
    return Features(torch.from_numpy(values), torch.from_numpy(positions), width)
