"""A sweep's jobs as results.csv lists them, and their settings in order of merit."""

import csv
import io
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep.report.numerals import number, score


@dataclass(frozen=True)
class Entry:
    job: int
    point: dict[str, str]  # the swept keys and their values
    status: str
    scores: dict[str, float]  # the finite ones, by names such as `test/loss`
    error: str

    def value(self, metric: str) -> float | None:
        """On the validation split or, where there is none, on the test split."""
        return self.scores.get(f"val/{metric}", self.scores.get(f"test/{metric}"))


@dataclass(frozen=True)
class Setting:
    """The jobs that differ only in their seed."""

    point: dict[str, str]
    entries: list[Entry]

    def values(self, metric: str) -> list[float]:
        return [value for entry in self.entries if (value := entry.value(metric)) is not None]

    def spread(self, name: str) -> str:
        """The mean and standard deviation of a score."""
        values = [entry.scores[name] for entry in self.entries if name in entry.scores]
        mean = score(statistics.fmean(values) if values else None, name)
        if len(values) < 2:
            return mean
        deviation = statistics.stdev(values)
        return f"{mean} ± {score(deviation, name) if name.endswith('accuracy') else number(deviation, 2)}"

    def statuses(self) -> Counter[str]:
        return Counter(entry.status for entry in self.entries)


def ranked(entries: Iterable[Entry], metric: str) -> list[Setting]:
    """The best first. A setting that failed for some seeds ranks below every one that did not."""
    settings: dict[tuple[str, ...], Setting] = {}
    for entry in entries:
        point = {key: value for key, value in entry.point.items() if key != "seed"}
        settings.setdefault(tuple(point.values()), Setting(point, [])).entries.append(entry)

    def badness(setting: Setting) -> tuple[float, float]:
        values, sign = setting.values(metric), -1 if metric == "accuracy" else 1
        return 1 - len(values) / len(setting.entries), sign * statistics.fmean(values) if values else math.inf

    return sorted(settings.values(), key=badness)


def score_names(entries: Sequence[Entry]) -> list[str]:
    return list({name: None for entry in entries for name in entry.scores})


def read_entries(path: Path) -> list[Entry]:
    header, *rows = csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")))
    header, status = list(map(_as_typed, header)), header.index("status")
    return [
        Entry(
            job=int(row[0]),
            point={key: _as_typed(cell) for key, cell in zip(header[1:status], row[1:status], strict=True)},
            status=row[status],
            scores={name: float(cell) for name, cell in list(zip(header, row, strict=True))[status + 2 : -1] if cell},
            error=_as_typed(row[-1]),
        )
        for row in rows
    ]


def _as_typed(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it. A pair of them is Hydra's quoting."""
    return re.sub(r"^'(?=[-=+@\t\r])(?!.*'$)", "", cell)


def short(value: str) -> str:
    """A search draws floats of seventeen digits."""
    return f"{float(value):.4g}" if re.fullmatch(r"-?\d+\.\d{9,}(e-?\d+)?", value) else value
