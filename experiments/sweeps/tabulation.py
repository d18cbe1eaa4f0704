"""A sweep's results, from its folder alone: results.csv, its page, and the table that is printed."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.sweeps.conditions import conditions_of
from lockstep.experiments.sweeps.roster import TABLE, Point, Roster, RungScore
from lockstep.experiments.sweeps.values import bare
from lockstep.report.console import console
from lockstep.report.pages import write_sweep_page, write_verdict_page
from lockstep.report.pairing import Pairing
from lockstep.report.ranking import (
    COVERAGE,
    NOT_RANKED,
    READINGS,
    SCORES,
    SPLITS,
    Entry,
    Setting,
    any_stopped,
    coverage_caveats,
    ranked,
    readings_of,
    score_names,
    short,
)
from lockstep.report.spreadsheet import write_csv
from lockstep.report.tables import print_table
from lockstep.report.verdict_text import VERDICT_FILE
from lockstep.runs.folder import RunFolder

_ROWS = 40  # that are printed; results.csv has them all
_FRESH_SECONDS = 60


class JobResult(NamedTuple):
    number: int
    point: Point
    folder: str  # within the sweep's
    outcome: Outcome
    rungs: Mapping[float, RungScore]
    conditions: Point  # those in which the sweep's jobs differ
    split: str  # on which they all have a score

    def entry(self) -> Entry:
        outcome = self.outcome
        summary = self.outcome.summary
        value = summary.get(self.split, {}).get(outcome.metric)
        shown = [name for name in SCORES if name.partition("/")[0] in ("val", self.split, "test")]
        return Entry(
            job=self.number,
            folder=self.folder,
            point={"seed" if bare(key) == "seed" else key: own for key, own in self.point.items()} | self.conditions,
            status="stopped" if outcome.length_share < 1 else outcome.status,
            error=summary.get("error"),
            steps=summary.get("steps"),
            scores=_numbers_at(summary, shown, "/"),
            decisive=f"{self.split}/{outcome.metric}",
            value=value,
            cost=outcome.cost_of(value and 0) if self.split == "test" else outcome.cost_of(value),
            readings=_numbers_at(summary, READINGS, "."),
            coverage_warning=summary.get("precision", {}).get("warning"),
            length_share=outcome.length_share,
            rungs={share: score.value for share, score in self.rungs.items()},
        )


def _numbers_at(summary: dict[str, Any], paths: Iterable[str], separator: str) -> dict[str, float]:
    """Read these paths from a summary, and leave out those that it lacks."""
    found = {}
    for path in paths:
        section, _, key = path.rpartition(separator)
        if (value := (summary.get(section, {}) if section else summary).get(key)) is not None:
            found[path] = value
    return found


def read_results(roster: Roster) -> list[JobResult]:
    outcomes = Outcome.read_all([roster.folder / job.folder for job in roster.jobs])
    scored = [outcome for outcome in outcomes if outcome.value is not None]
    split = next((split for split in SPLITS if all(of.metric in of.summary.get(split, {}) for of in scored)), "test")
    conditions = [conditions_of(RunFolder(outcome.folder)) for outcome in outcomes]
    begun = list(filter(None, conditions))
    varying = [key for key in begun[0] if len({own[key] for own in begun}) > 1] if begun else []
    shown = [key for key in varying if key not in map(bare, roster.keys)]
    results = []
    for number, (job, outcome, own) in enumerate(zip(roster.jobs, outcomes, conditions, strict=True)):
        if job.error and outcome.status not in ("finished", "diverged"):
            outcome = Outcome(outcome.folder, {"status": "failed", "error": job.error})
        differences = {key: (own or begun[-1])[key] for key in shown}
        results.append(JobResult(number, job.point, job.folder, outcome, job.rungs, differences, split))
    return results


def tabulate(folder: Path) -> list[JobResult]:
    """Write results.csv and the page."""
    with FileLock(folder / ".results.lock"):
        roster = Roster.read(folder)
        results = read_results(roster)
        entries = [result.entry() for result in results]
        names = score_names(entries)
        readings = readings_of(entries)
        first = results[0]
        rows: list[list[Any]] = [
            ["job", *first.point, "status", *first.conditions, "steps", *names, *readings, "error"]
        ]
        for result, entry in zip(results, entries, strict=True):
            numbers = [entry.steps, *map(entry.scores.get, names), *map(entry.readings.get, readings)]
            state = [entry.status, *result.conditions.values()]
            rows.append([entry.job, *result.point.values(), *state, *numbers, entry.error])
        if any(result.folder != str(result.number) for result in results):
            for row, name in zip(rows, ["folder", *(result.folder for result in results)], strict=True):
                row.append(name)
        write_csv(folder / TABLE, rows)
        if (folder / VERDICT_FILE).is_file():
            write_verdict_page(folder, entries, roster.overrides)
        else:
            write_sweep_page(folder, entries, roster.overrides)
    return results


def tabulate_after_a_job(folder: Path) -> None:
    """A large sweep's table is rewritten once a minute at most, as long as a job is still to come that will do it."""
    jobs = Roster.read(folder).jobs
    table = folder / TABLE
    is_fresh = len(jobs) > _ROWS and table.exists() and time.time() - table.stat().st_mtime < _FRESH_SECONDS
    if not (is_fresh and Outcome.read(folder / jobs[-1].folder).status == "queued"):
        tabulate(folder)


def print_sweep(results: Sequence[JobResult]) -> None:
    """A row for each setting, the best first, with the mean and standard deviation over its seeds."""
    entries = [result.entry() for result in results]
    settings = ranked(entries)
    names = score_names(entries)
    pairing = Pairing.of(settings)
    columns: dict[str, Callable[[Setting], str]] = {
        re.sub("[/_]", " ", name): partial(Setting.spread, name=name) for name in names
    }
    if any_stopped(entries):
        columns = {"steps": Setting.steps, **columns}
    if pairing:
        columns[pairing.title] = pairing.gap
    if COVERAGE in readings_of(entries):
        columns[READINGS[COVERAGE].title] = partial(Setting.reading, name=COVERAGE)
    rows = [
        [
            *map(short, setting.point.values()),
            count_by_status(setting.entries),
            *(show(setting) for show in columns.values()),
        ]
        for setting in settings[:_ROWS]
    ]
    keys = [*settings[0].point, "jobs"]
    print_table([*keys, *columns], rows, labels=len(keys))
    if len(settings) > _ROWS:
        console.print(f"{len(settings) - _ROWS} more settings are in results.csv.")
    if pairing:
        console.print(pairing.explanation, soft_wrap=True)
    if len(settings) > 1 and settings[0].values and not settings[0].entries[0].is_ranked:
        console.print(NOT_RANKED, soft_wrap=True)
    for caveat in coverage_caveats(entries):
        console.print(caveat, style="yellow", soft_wrap=True)
    print_failures(results)


def print_failures(results: Sequence[JobResult]) -> None:
    failures = [result.entry() for result in results if result.outcome.status in ("failed", "diverged")]
    for entry in failures[:_ROWS]:
        console.print(f"job {entry.job} ({label(entry.point)}) {entry.status}: {entry.error}", soft_wrap=True)
    if len(failures) > _ROWS:
        console.print(f"{len(failures) - _ROWS} more failures are in results.csv.")


def label(point: Point) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())


def count_by_status(jobs: Sequence[Outcome | Entry]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(job.status for job in jobs).items())
