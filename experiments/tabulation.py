"""A sweep's results: results.csv, and the table that is printed."""

import csv
import io
import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.grid import Job
from experiments.outcome import Outcome
from lockstep.report.console import console
from lockstep.report.tables import percent, print_table
from lockstep.runs.files import write_atomically

Results = Sequence[tuple[Job, Outcome]]

_ROWS = 40  # that are printed; results.csv has them all
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def write_results(path: Path, results: Results) -> None:
    splits = _splits(results)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    scores = [(split, key) for split in splits for key in ("loss", "accuracy")]
    writer.writerow(map(_inert, ["job", *results[0][0].point, "status", "steps", *map("/".join, scores), "error"]))
    for job, outcome in results:
        summary = outcome.summary
        values = [summary.get(split, {}).get(key) for split, key in scores]
        row = [job.number, *job.point.values(), outcome.status, summary.get("steps"), *values, summary.get("error")]
        writer.writerow(map(_inert, row))
    write_atomically(path, text.getvalue())


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    formula = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if formula else cell


def print_sweep(results: Results) -> None:
    """A row for each setting, the best first, with the mean and standard deviation over its seeds."""
    keys = [key for key in results[0][0].point if key != "seed"]
    settings: dict[tuple[str, ...], list[Outcome]] = {}
    for job, outcome in results:
        settings.setdefault(tuple(job.point[key] for key in keys), []).append(outcome)
    scores = [(split, key) for split in _splits(results) for key in ("accuracy", "loss")]
    ranked = sorted(settings.items(), key=lambda setting: _badness(setting[1]))
    rows = [
        [*map(_short, values), _roll(outcomes), *(_spread(outcomes, *score) for score in scores)]
        for values, outcomes in ranked[:_ROWS]
    ]
    print_table([*keys, "jobs", *map(" ".join, scores)], rows, labels=len(keys) + 1)
    if len(ranked) > _ROWS:
        console.print(f"{len(ranked) - _ROWS} more settings are in results.csv.")
    failures = [(job, outcome) for job, outcome in results if outcome.status in ("failed", "diverged")]
    for job, outcome in failures[:_ROWS]:
        console.print(f"job {job.number} ({job.label}) {outcome.status}: {outcome.summary['error']}", soft_wrap=True)
    if len(failures) > _ROWS:
        console.print(f"{len(failures) - _ROWS} more failures are in results.csv.")


def _splits(results: Results) -> list[str]:
    return [split for split in ("val", "test") if split == "test" or any(split in o.summary for _, o in results)]


def _badness(outcomes: Sequence[Outcome]) -> tuple[float, float]:
    """A setting that failed for some seeds ranks below every one that did not."""
    values = [outcome.value for outcome in outcomes if outcome.value is not None]
    sign = -1 if outcomes[0].metric == "accuracy" else 1
    return 1 - len(values) / len(outcomes), sign * statistics.fmean(values) if values else math.inf


def _roll(outcomes: Sequence[Outcome]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(o.status for o in outcomes).items())


def _spread(outcomes: Sequence[Outcome], split: str, key: str) -> str:
    values = [value for o in outcomes if (value := o.summary.get(split, {}).get(key)) is not None]
    show = percent if key == "accuracy" else "{:.4g}".format
    if len(values) < 2:
        return show(values[0]) if values else "-"
    return f"{show(statistics.fmean(values))} ± {show(statistics.stdev(values))}"


def _short(value: str) -> str:
    """A search draws floats of seventeen digits."""
    return f"{float(value):.4g}" if re.fullmatch(r"-?\d+\.\d{9,}(e-?\d+)?", value) else value
