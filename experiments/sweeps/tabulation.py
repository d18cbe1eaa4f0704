"""A sweep's results, from its folder alone: results.csv, its page, and the table that is printed."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from lockstep.core.errors import UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.experiments.running.outcome import Outcome
from lockstep.report.console import console
from lockstep.report.pages import write_sweep_page, write_verdict_page
from lockstep.report.pairing import Pairing
from lockstep.report.ranking import (
    COVERAGE,
    READINGS,
    SCORES,
    Entry,
    Setting,
    coverage_caveats,
    ranked,
    readings_of,
    score_names,
    short,
)
from lockstep.report.spreadsheet import write_csv
from lockstep.report.tables import print_table
from lockstep.report.verdict_text import VERDICT_FILE
from lockstep.runs.folder import FORMAT_VERSION

MARKER = "sweep.json"
_ROWS = 40  # that are printed; results.csv has them all


class Result(NamedTuple):
    number: int
    point: dict[str, str]  # the swept keys and their values here, in Hydra's grammar
    outcome: Outcome

    def entry(self) -> Entry:
        outcome, summary = self.outcome, self.outcome.summary
        scores = _numbers_at(summary, SCORES, "/")
        readings = _numbers_at(summary, READINGS, ".")
        error = summary.get("error")
        return Entry(self.number, self.point, outcome.status, error, scores, outcome.value, outcome.cost, readings)


def _numbers_at(summary: dict[str, Any], paths: Iterable[str], separator: str) -> dict[str, float]:
    """Those that are there."""
    found = {}
    for path in paths:
        section, _, key = path.rpartition(separator)
        if (value := (summary.get(section, {}) if section else summary).get(key)) is not None:
            found[path] = value
    return found


def keep_roster(
    folder: Path, overrides: Sequence[str], points: Sequence[dict[str, str]], errors: dict[int, str]
) -> None:
    """`errors` are those of jobs that failed before they had a folder to say so in."""
    jobs = [{"point": point, "error": errors.get(number)} for number, point in enumerate(points)]
    write_atomically(folder / MARKER, to_json({"format_version": FORMAT_VERSION, "overrides": overrides, "jobs": jobs}))


def _roster(folder: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if "jobs" in (roster := json.loads((folder / MARKER).read_bytes())):
            return roster
    raise UserError(f"{folder / MARKER} is damaged. Run the sweep's command again, which rewrites it.")


def read_points(folder: Path) -> list[dict[str, str]]:
    """Those of the jobs that the folder has so far."""
    return [job["point"] for job in _roster(folder)["jobs"]] if (folder / MARKER).is_file() else []


def sweep_size(run: Path) -> int:
    """The number of jobs in the sweep that a run is a job of, or 0."""
    return len(_roster(run.parent)["jobs"]) if run.name.isdecimal() and (run.parent / MARKER).is_file() else 0


def read_results(folder: Path) -> list[Result]:
    jobs, results = _roster(folder)["jobs"], []
    for number, outcome in enumerate(Outcome.read_all([folder / str(number) for number in range(len(jobs))])):
        if jobs[number]["error"] and outcome.status not in ("finished", "diverged"):
            outcome = Outcome(outcome.folder, {"status": "failed", "error": jobs[number]["error"]})
        results.append(Result(number, jobs[number]["point"], outcome))
    return results


def tabulate(folder: Path) -> list[Result]:
    """Write results.csv and the page. Under SLURM every job does so as it ends."""
    with FileLock(folder / ".results.lock"):
        results = read_results(folder)
        entries = [result.entry() for result in results]
        names = score_names(entries)
        readings = readings_of(entries)
        rows: list[list[Any]] = [["job", *results[0].point, "status", "steps", *names, *readings, "error"]]
        for (number, point, outcome), entry in zip(results, entries, strict=True):
            numbers = [outcome.summary.get("steps"), *map(entry.scores.get, names), *map(entry.readings.get, readings)]
            rows.append([number, *point.values(), outcome.status, *numbers, entry.error])
        write_csv(folder / "results.csv", rows)
        overrides = _roster(folder)["overrides"]
        if (folder / VERDICT_FILE).is_file():
            write_verdict_page(folder, entries, overrides)
        else:
            metric = min((result.outcome for result in results), key=lambda outcome: outcome.cost).metric
            write_sweep_page(folder, entries, metric, overrides)
    return results


def print_sweep(results: Sequence[Result]) -> None:
    """A row for each setting, the best first, with the mean and standard deviation over its seeds."""
    entries = [result.entry() for result in results]
    settings, names = ranked(entries), score_names(entries)
    pairing = Pairing.of(settings)
    columns: dict[str, Callable[[Setting], str]] = {
        name.replace("/", " "): partial(Setting.spread, name=name) for name in names
    }
    if pairing:
        columns[pairing.title] = pairing.gap
    if COVERAGE in readings_of(entries):
        columns[READINGS[COVERAGE].title] = partial(Setting.reading, name=COVERAGE)
    rows = [
        [*map(short, setting.point.values()), roll(setting.entries), *(show(setting) for show in columns.values())]
        for setting in settings[:_ROWS]
    ]
    keys = [*settings[0].point, "jobs"]
    print_table([*keys, *columns], rows, labels=len(keys))
    if len(settings) > _ROWS:
        console.print(f"{len(settings) - _ROWS} more settings are in results.csv.")
    if pairing:
        console.print(pairing.explanation, soft_wrap=True)
    for caveat in coverage_caveats(entries):
        console.print(caveat, style="yellow", soft_wrap=True)
    print_failures(results)


def print_failures(results: Sequence[Result]) -> None:
    failures = [result.entry() for result in results if result.outcome.status in ("failed", "diverged")]
    for entry in failures[:_ROWS]:
        console.print(f"job {entry.job} ({label(entry.point)}) {entry.status}: {entry.error}", soft_wrap=True)
    if len(failures) > _ROWS:
        console.print(f"{len(failures) - _ROWS} more failures are in results.csv.")


def label(point: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())


def roll(jobs: Sequence[Outcome | Entry]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(job.status for job in jobs).items())
