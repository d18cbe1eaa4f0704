"""A sweep's results, from its folder alone: results.csv, its page, and the table that is printed."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from lockstep.core.files import write_csv
from lockstep.experiments.running.manifest import TABLE, JobEntry, Point, SweepManifest, bare, label
from lockstep.experiments.running.outcome import Outcome, count_by_status
from lockstep.experiments.running.resuming import conditions_of
from lockstep.report.console import console
from lockstep.report.pages import write_sweep_page, write_verdict_page
from lockstep.report.ranking import (
    COVERAGE,
    READINGS,
    SCORES,
    SPLITS,
    Entry,
    Pairing,
    Setting,
    any_stopped,
    coverage_caveats,
    ranked,
    readings_of,
    score_names,
    short,
)
from lockstep.report.tables import print_table
from lockstep.report.verdict_text import VERDICT_FILE
from lockstep.runs.folder import RunFolder

_ROWS = 40  # that are printed; results.csv has them all
_FRESH_SECONDS = 60


def _entry(number: int, job: JobEntry, outcome: Outcome, conditions: Point, split: str) -> Entry:
    """`conditions` are those in which the sweep's jobs differ, and `split` is one on which they all have a score."""
    if job.error and outcome.status not in ("finished", "diverged"):
        outcome = Outcome(outcome.folder, {"status": "failed", "error": job.error})
    summary = outcome.summary
    value = summary.get(split, {}).get(outcome.metric)
    shown = [name for name in SCORES if name.partition("/")[0] in ("val", split, "test")]
    return Entry(
        job=number,
        folder=job.folder,
        point={"seed" if bare(key) == "seed" else key: own for key, own in job.point.items()} | conditions,
        status="stopped" if outcome.length_share < 1 else outcome.status,
        error=summary.get("error"),
        steps=summary.get("steps"),
        scores=_numbers_at(summary, shown, "/"),
        decisive=f"{split}/{outcome.metric}",
        value=value,
        cost=outcome.cost_of(value and 0) if split == "test" else outcome.cost_of(value),
        readings=_numbers_at(summary, READINGS, "."),
        coverage_warning=summary.get("precision", {}).get("warning"),
        length_share=outcome.length_share,
        rungs={share: score.value for share, score in job.rungs.items()},
        is_script="script" in summary,
    )


def _numbers_at(summary: dict[str, Any], paths: Iterable[str], separator: str) -> dict[str, float]:
    """Read these paths from a summary, and leave out those that it lacks."""
    found = {}
    for path in paths:
        section, _, key = path.rpartition(separator)
        if (value := (summary.get(section, {}) if section else summary).get(key)) is not None:
            found[path] = value
    return found


def read_entries(manifest: SweepManifest) -> tuple[list[Entry], list[str]]:
    """An entry for each job, and the names of the conditions in which the jobs differ."""
    outcomes = Outcome.read_all(list(manifest.run_folders()))
    scored = [outcome for outcome in outcomes if outcome.value is not None]
    split = next((split for split in SPLITS if all(of.metric in of.summary.get(split, {}) for of in scored)), "test")
    conditions = [conditions_of(RunFolder(outcome.folder)) for outcome in outcomes]
    begun = list(filter(None, conditions))
    varying = [key for key in begun[0] if len({own[key] for own in begun}) > 1] if begun else []
    shown = [key for key in varying if key not in map(bare, manifest.keys)]
    differences = [{key: (own or begun[-1])[key] for key in shown} for own in conditions]
    jobs = enumerate(zip(manifest.jobs, outcomes, differences, strict=True))
    return [_entry(number, job, outcome, own, split) for number, (job, outcome, own) in jobs], shown


def tabulate(folder: Path) -> list[Entry]:
    """Write results.csv and the page."""
    with FileLock(folder / ".results.lock"):
        manifest = SweepManifest.read(folder)
        entries, conditions = read_entries(manifest)
        names = score_names(entries)
        readings = readings_of(entries)
        rows: list[list[Any]] = [["job", *manifest.keys, "status", *conditions, "steps", *names, *readings, "error"]]
        for job, entry in zip(manifest.jobs, entries, strict=True):
            numbers = [entry.steps, *map(entry.scores.get, names), *map(entry.readings.get, readings)]
            state = [entry.status, *map(entry.point.get, conditions)]
            rows.append([entry.job, *job.point.values(), *state, *numbers, entry.error])
        if any(entry.folder != str(entry.job) for entry in entries):
            for row, name in zip(rows, ["folder", *(entry.folder for entry in entries)], strict=True):
                row.append(name)
        write_csv(folder / TABLE, rows)
        if (folder / VERDICT_FILE).is_file():
            write_verdict_page(folder, entries, manifest.overrides)
        else:
            write_sweep_page(folder, entries, manifest.overrides)
    return entries


def tabulate_after_a_job(folder: Path) -> None:
    """A large sweep's table is rewritten once a minute at most, as long as a job is still to come that will do it."""
    jobs = SweepManifest.read(folder).jobs
    table = folder / TABLE
    is_fresh = len(jobs) > _ROWS and table.exists() and time.time() - table.stat().st_mtime < _FRESH_SECONDS
    if not (is_fresh and Outcome.read(folder / jobs[-1].folder).status == "queued"):
        tabulate(folder)


def print_sweep(entries: Sequence[Entry]) -> None:
    """A row for each setting, the best first, with the mean and standard deviation over its seeds."""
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
        console.print(settings[0].entries[0].why_not_ranked, soft_wrap=True)
    for caveat in coverage_caveats(entries):
        console.print(caveat, style="yellow", soft_wrap=True)
    print_failures(entries)


def print_failures(entries: Sequence[Entry]) -> None:
    failures = [entry for entry in entries if entry.status in ("failed", "diverged")]
    for entry in failures[:_ROWS]:
        console.print(f"job {entry.job} ({label(entry.point)}) {entry.status}: {entry.error}", soft_wrap=True)
    if len(failures) > _ROWS:
        console.print(f"{len(failures) - _ROWS} more failures are in results.csv.")
