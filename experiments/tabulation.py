"""A sweep's results, from its folder alone: results.csv, and the table that is printed."""

import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from experiments.outcome import Outcome
from lockstep.errors import UserError
from lockstep.report.console import console
from lockstep.report.spreadsheet import write_csv
from lockstep.report.tables import print_table, show
from lockstep.runs.files import to_json, write_atomically
from lockstep.runs.folder import FORMAT_VERSION

MARKER = "sweep.json"
_ROWS = 40  # that are printed; results.csv has them all


class Result(NamedTuple):
    number: int
    point: dict[str, str]  # the swept keys and their values here, in Hydra's grammar
    outcome: Outcome


def keep_roster(
    folder: Path, overrides: Sequence[str], points: Sequence[dict[str, str]], errors: dict[int, str]
) -> None:
    """`errors` are those of jobs that failed before they had a folder to say so in."""
    jobs = [{"point": point, "error": errors.get(number)} for number, point in enumerate(points)]
    write_atomically(folder / MARKER, to_json({"format_version": FORMAT_VERSION, "overrides": overrides, "jobs": jobs}))


def read_results(folder: Path) -> list[Result]:
    try:
        jobs = json.loads((folder / MARKER).read_bytes())["jobs"]
    except (ValueError, KeyError) as error:
        raise UserError(f"{folder / MARKER} is damaged. Run the sweep's command again, which rewrites it.") from error
    results = []
    for number, outcome in enumerate(Outcome.read_all([folder / str(number) for number in range(len(jobs))])):
        if jobs[number]["error"] and outcome.status not in ("finished", "diverged"):
            outcome = Outcome(outcome.folder, {"status": "failed", "error": jobs[number]["error"]})
        results.append(Result(number, jobs[number]["point"], outcome))
    return results


def tabulate(folder: Path) -> list[Result]:
    """Write results.csv. Under SLURM every job does so as it ends."""
    with FileLock(folder / ".results.lock"):
        results = read_results(folder)
        scores = _scores(results)
        rows: list[list[Any]] = [["job", *results[0].point, "status", "steps", *map("/".join, scores), "error"]]
        for number, point, outcome in results:
            summary = outcome.summary
            values = [summary.get(split, {}).get(key) for split, key in scores]
            rows.append([number, *point.values(), outcome.status, summary.get("steps"), *values, summary.get("error")])
        write_csv(folder / "results.csv", rows)
    return results


def print_sweep(results: Sequence[Result]) -> None:
    """A row for each setting, the best first, with the mean and standard deviation over its seeds."""
    keys = [key for key in results[0].point if key != "seed"]
    settings: dict[tuple[str, ...], list[Outcome]] = {}
    for _, point, outcome in results:
        settings.setdefault(tuple(point[key] for key in keys), []).append(outcome)
    scores = _scores(results)
    ranked = sorted(settings.items(), key=lambda setting: _badness(setting[1]))
    rows = [
        [*map(_short, values), roll(outcomes), *(_spread(outcomes, *score) for score in scores)]
        for values, outcomes in ranked[:_ROWS]
    ]
    print_table([*keys, "jobs", *map(" ".join, scores)], rows, labels=len(keys) + 1)
    if len(ranked) > _ROWS:
        console.print(f"{len(ranked) - _ROWS} more settings are in results.csv.")
    failures = [result for result in results if result.outcome.status in ("failed", "diverged")]
    for number, point, outcome in failures[:_ROWS]:
        console.print(f"job {number} ({label(point)}) {outcome.status}: {outcome.summary['error']}", soft_wrap=True)
    if len(failures) > _ROWS:
        console.print(f"{len(failures) - _ROWS} more failures are in results.csv.")


def label(point: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())


def roll(outcomes: Sequence[Outcome]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(o.status for o in outcomes).items())


def _scores(results: Sequence[Result]) -> list[tuple[str, str]]:
    """The splits and scores that any job has."""
    pairs = [(split, key) for split in ("val", "test") for key in ("accuracy", "rmse", "loss")]
    return [(split, key) for split, key in pairs if any(key in r.outcome.summary.get(split, {}) for r in results)]


def _badness(outcomes: Sequence[Outcome]) -> tuple[float, float]:
    """A setting that failed for some seeds ranks below every one that did not."""
    values = [outcome.cost for outcome in outcomes if outcome.value is not None]
    return 1 - len(values) / len(outcomes), statistics.fmean(values) if values else math.inf


def _spread(outcomes: Sequence[Outcome], split: str, key: str) -> str:
    values = [value for o in outcomes if (value := o.summary.get(split, {}).get(key)) is not None]
    if len(values) < 2:
        return show(key, values[0] if values else None)
    return show(key, {"mean": statistics.fmean(values), "std": statistics.stdev(values)})


def _short(value: str) -> str:
    """A search draws floats of seventeen digits."""
    return f"{float(value):.4g}" if re.fullmatch(r"-?\d+\.\d{9,}(e-?\d+)?", value) else value
