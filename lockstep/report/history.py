"""metrics.jsonl as curves, however long it is."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lockstep.report.canvas import Array

_ROWS = 400  # between this many and twice as many are parsed, of the training rows and of the evaluations
_LOSS = re.compile(rb'\{"step": (\d+),.*?"train/loss": (-?\d[\d.e+-]*)[,}]')


class Curve(NamedTuple):
    """The finite values of a metric. There is at least one."""

    steps: Array
    values: Array


def read_curves(path: Path) -> dict[str, Curve]:
    """The training loss is whole, so that no spike is lost. Other curves may be thinned, and keep both their ends."""
    losses = []
    training = _Thinned()
    evaluations = _Thinned()
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            if loss := _LOSS.match(line):
                losses.append((int(loss[1]), float(loss[2])))
                training.add(line)
            if not loss or b'"test/loss"' in line:
                evaluations.add(line)

    points: dict[str, dict[int, float]] = defaultdict(dict)
    for line in training.lines() + evaluations.lines():
        with suppress(ValueError):  # a kill cut it short
            row = json.loads(line)
            for name, value in row.items():
                if value is not None:
                    points[name][row["step"]] = value
    points["train/loss"].update(losses)
    return {name: Curve(*np.array(sorted(own.items()), float).T) for name, own in points.items() if own}


class _Thinned:
    """Evenly spaced lines of a stream whose length is not known, and its last."""

    def __init__(self) -> None:
        self._kept: list[bytes] = []
        self._last = b""
        self._seen = 0
        self._stride = 1

    def add(self, line: bytes) -> None:
        if self._seen % self._stride == 0:
            self._kept.append(line)
            if len(self._kept) > 2 * _ROWS:
                self._kept = self._kept[::2]
                self._stride = 2 * self._stride
        self._last = line
        self._seen = self._seen + 1

    def lines(self) -> list[bytes]:
        return [*self._kept, self._last]
