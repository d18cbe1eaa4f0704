"""A verdict: a sweep over one key, which adds seeds until each candidate is decided against the baseline."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from hydra.types import HydraContext
from omegaconf import DictConfig

from lockstep.core.equivalence import FIRST_LOOK, Verdict, decide, doubt_about_margin
from lockstep.core.errors import UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.experiments.cli import FAILED, INTERRUPTED, Unfinished
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.same_code import changes
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import Slurm
from lockstep.experiments.sweeps import evidence
from lockstep.experiments.sweeps.grid import Grid, SweepJob, check_size
from lockstep.experiments.sweeps.launching import names_a_launcher
from lockstep.experiments.sweeps.roster import MARKER
from lockstep.experiments.sweeps.runner import Runner
from lockstep.experiments.sweeps.tabulation import print_failures, tabulate
from lockstep.experiments.sweeps.values import bare
from lockstep.report.console import console, print_messages
from lockstep.report.verdict_text import VERDICT_FILE, print_verdict, read_verdict, signed, with_interval
from lockstep.runs.folder import FORMAT_VERSION, PAGE, RunFolder, is_vacant

log = logging.getLogger("lockstep.verdict")

_SEEDS_FOR_SAME = 5  # three that agree would pass, half of the time, a candidate that fails on one seed in five
_UNTRAINED = "untrained"  # the folder of the runs of no steps

# Trains these values of the key on the first so many seeds, and gives the losses of those that can be compared.
TrainSeeds = Callable[[Sequence[str], int], Mapping[str, Sequence[float]]]


def add_seeds(values: Sequence[str], train: TrainSeeds, margin: float, max_seeds: int) -> Iterator[dict[str, Verdict]]:
    """The verdicts of each round, on the candidates that were still open. The first value is the baseline."""
    baseline, *candidates = values
    seeds = FIRST_LOOK
    enough = min(_SEEDS_FOR_SAME, max_seeds)
    while candidates:
        losses = train([baseline, *candidates], seeds)
        if baseline not in losses:
            return
        found = {
            value: decide(losses[baseline], losses[value], margin, max_seeds=max_seeds)
            for value in candidates
            if value in losses
        }
        early = [value for value in found if found[value].outcome == "same" and seeds < enough]
        found |= {value: replace(found[value], outcome="undecided", more_seeds=enough - seeds) for value in early}
        yield found
        candidates = [value for value in found if found[value].outcome == "undecided" and seeds < max_seeds]
        seeds = enough if early == candidates else min(seeds + seeds // 3, max_seeds)


def judge(arguments: Sequence[str], base: DictConfig, context: HydraContext) -> None:
    print_messages()
    trial = _Comparison(arguments, base, context)
    folder = trial.grid.folder
    if not is_vacant(folder) and not (folder / MARKER).is_file():
        raise UserError(f"{folder} holds something other than a Lockstep verdict. Choose another output_dir.")

    trial.grid.tell_ignored()
    status = "finished"
    with trial.runner.numbering.holding_the_folder():
        try:
            trial.run()
        except KeyboardInterrupt:
            status = "interrupted"
        if trial.runner.numbers:
            trial.write(status)
            print_failures(tabulate(folder))
    if status == "interrupted":
        raise Unfinished(f"Interrupted. To resume, run the same command with output_dir={folder}", INTERRUPTED)
    report = read_verdict(folder)
    print_verdict(report)
    console.print(f"Verdict folder: {folder}\nReport: {folder / PAGE}", soft_wrap=True)
    if others := [each for each in report["candidates"] if each["outcome"] not in ("same", "better")]:
        raise Unfinished("; ".join(f"{each['overrides'][0]} is {each['outcome']}" for each in others) + ".", FAILED)


class _Comparison:
    """The jobs of a verdict, and what is known from them so far."""

    def __init__(self, arguments: Sequence[str], base: DictConfig, context: HydraContext) -> None:
        given = Grid(arguments, base, context.config_loader)
        self._key, self._values = _compared(given)
        first = given.job(0, given.first_point()).config
        _check_launch(first, base)
        assert first.verdict
        self._margin = first.verdict.margin
        if doubt := doubt_about_margin(self._margin):
            log.warning(doubt)
        self._seeds = range(first.seed, first.seed + first.verdict.max_seeds)
        check_size(len(self._values) * len(self._seeds), first.sweep.max_jobs)

        others = [argument for argument in arguments if argument.lstrip("+").partition("=")[0] != "seed"]
        self.grid = Grid([*others, f"seed=range({self._seeds.start},{self._seeds.stop})"], base, context.config_loader)
        self.runner = Runner(self.grid, arguments)
        self._jobs: dict[str, list[SweepJob]] = {value: [] for value in self._values}  # by value, and then by seed
        self._outcomes: dict[str, list[Outcome]] = {value: [] for value in self._values}
        self._verdicts: dict[str, Verdict] = {}
        self._untrained_losses: dict[str, float] = {}
        self._edited: set[str] = set()  # what has changed since a job ran it, and was allowed to

    def run(self) -> None:
        if set(map(bare, self.runner.numbering.roster.keys)) - {bare(self._key), "seed"}:
            raise UserError(f"{self.grid.folder} holds a sweep over other keys. Choose another output_dir.")
        for found in add_seeds(self._values, self._train, self._margin, len(self._seeds)):
            found = {value: self._with_evidence(own) for value, own in found.items()}
            self._verdicts |= found
            self.write("running")
            log.info("")
            for value, own in found.items():
                gap = with_interval(own.gap, own.interval)
                outcome = "the same" if own.outcome == "same" else own.outcome
                log.info(f"After {len(own.gaps)} seeds, {self._key}={value} is {outcome}: {gap}")

    def _train(self, values: Sequence[str], seeds: int) -> dict[str, list[float]]:
        new = self._seeds[len(self._jobs[values[0]]) : seeds]
        jobs = self.runner.numbering.jobs({self._key: value, "seed": str(seed)} for seed in new for value in values)
        if new.start == self._seeds.start:
            evidence.check_same_test(self._key, {job.point[self._key]: job.config for job in jobs[: len(values)]})
        for job, outcome in zip(jobs, self.runner.run(jobs), strict=True):
            self._edited.update(changes(RunFolder(Path(job.config.output_dir)), job.config))
            self._jobs[job.point[self._key]].append(job)
            self._outcomes[job.point[self._key]].append(outcome)
        losses = {value: self._losses(value) for value in values if not self._obstacle(value)}
        for value in list(losses) if values[0] in losses else ():
            if reason := self._doubt(value):
                seen = decide(losses[values[0]], losses.pop(value), self._margin, max_seeds=len(self._seeds))
                self._verdicts[value] = replace(seen, outcome="undecided", more_seeds=None, reason=reason)
        return losses

    def _losses(self, value: str) -> list[float]:
        return list(map(_loss, self._outcomes[value]))

    def _with_evidence(self, found: Verdict) -> Verdict:
        """A candidate is not the same if one that did not train at all would be."""
        if found.outcome != "same":
            return found
        trained = self._losses(self._values[0])[0]
        if abs(gap := (self._untrained(self._values[0]) - trained) / abs(trained)) >= self._margin:
            return found
        reason = (
            f"The untrained model would be the same too, with a gap of {signed(gap)}. "
            "Train the baseline further or faster, or lower verdict.margin."
        )
        return replace(found, outcome="undecided", reason=reason)

    def _untrained(self, value: str) -> float:
        if value not in self._untrained_losses:
            job = self._jobs[value][0]
            folder = self.grid.folder / _UNTRAINED / str(job.number)
            self._untrained_losses[value] = _loss(evidence.untrained(job.config, folder))
        return self._untrained_losses[value]

    def _doubt(self, value: str) -> str | None:
        """Why this candidate's losses say nothing about what is being compared, if they do not."""
        baseline = self._values[0]
        ours, theirs = self._outcomes[baseline], self._outcomes[value]
        if value == baseline or not theirs or any(map(_has_diverged, theirs)):
            return None
        precisions = [outcomes[0].summary.get("precision", {}) for outcomes in (theirs, ours)]
        group = bare(self._key).partition(".")[0]
        compares_precisions = group == "precision" or precisions[0].get("name") != precisions[1].get("name")
        if compares_precisions and (missed := precisions[0].get("warning") or precisions[1].get("warning")):
            return missed
        if evidence.may_score_by_the_batch(bare(self._key), self._jobs[value][0].config):
            before, after = self._untrained(baseline), self._untrained(value)
            if abs(after - before) > self._margin * abs(before):
                return evidence.SCORED_BY_THE_BATCH
        sides = [ours, theirs] if group in ("accelerator", "experiment") else [ours + theirs]
        return next(filter(None, map(evidence.doubt_about_devices, sides)), None)

    def _obstacle(self, value: str) -> str | None:
        """Why this value's losses cannot be compared, if they cannot."""
        is_baseline = value == self._values[0]
        for own, outcome in zip(self._jobs[value], self._outcomes[value], strict=True):
            job = f"Job {own.number}{', of the baseline,' if is_baseline else ''}"
            if _has_diverged(outcome):
                if is_baseline:
                    return f"{job} diverged, so there is nothing to compare with."
            elif "test" not in outcome.summary:
                return f"{job} failed. Remove the cause, and run the command again."
            elif is_baseline and not _loss(outcome):
                return f"{job} ended with a loss of 0, of which no gap is a share. Use harder data."
        return None

    def write(self, status: str) -> None:
        baseline, *candidates = self._values
        edits = [f"{each} has changed since some jobs ran, so a gap may come from that." for each in self._edited]
        report = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "margin": self._margin,
            "max_seeds": len(self._seeds),
            "baseline": self._trainings(baseline),
            "candidates": [self._trainings(value) | self._finding(value) for value in candidates],
            "caveats": sorted(edits),
        }
        write_atomically(self.grid.folder / VERDICT_FILE, to_json(report, indent=2))

    def _trainings(self, value: str) -> dict[str, Any]:
        return {
            "overrides": [f"{self._key}={value}"],
            "jobs": [job.number for job in self._jobs[value]],
            "losses": self._losses(value),
        }

    def _finding(self, value: str) -> dict[str, Any]:
        own = self._verdicts.get(value) or Verdict("undecided", math.nan, (-math.inf, math.inf), ())
        obstacle = self._obstacle(self._values[0]) or self._obstacle(value)
        precisions = [outcome.summary.get("precision", {}) for outcome in self._outcomes[value]]
        coverages = [precision["coverage"] for precision in precisions if "coverage" in precision]
        return {
            "outcome": own.outcome,
            "gap": own.gap,
            "interval": list(own.interval),
            "seeds": len(own.gaps),
            "gaps": list(own.gaps),
            "more_seeds": own.more_seeds,
            "coverage": median(coverages) if coverages else None,
            "reason": own.reason,
            "error": obstacle if own.outcome == "undecided" else None,
        }


def _compared(grid: Grid) -> tuple[str, list[str]]:
    """The swept key and its values."""
    if any(override.key_or_group == "seed" for override in grid.swept.values()):
        raise UserError("A verdict adds seeds itself. Give only the first as seed, and the most as verdict.max_seeds.")
    if len(grid.swept) != 1:
        found = f"this command sweeps {' and '.join(grid.swept)}" if grid.swept else "this command sweeps none"
        raise UserError(
            f"A verdict compares the values of one key, and {found}. "
            "List the baseline and then the candidates, as in precision=fp32,fp8."
        )
    ((key, override),) = grid.swept.items()
    if not override.is_discrete_sweep():
        raise UserError(f"{key} is an interval. List the baseline and then the candidates.")
    values = [point[key] for point in grid.points(grid.job(0, grid.first_point()).config.sweep.max_jobs)]
    if len(set(values)) < len(values):
        raise UserError(f"{override.input_line} has a value twice. Give each once.")
    return key, values


def _check_launch(config: Config, base: DictConfig) -> None:
    if config.search or names_a_launcher(base):
        raise UserError("A verdict chooses and numbers its own jobs. Drop search and hydra/launcher.")
    if isinstance(config.launcher, Slurm) and (config.launcher.dry_run or not config.launcher.wait):
        raise UserError("A verdict adds seeds by the results so far. Add launcher.wait=true, without a dry run.")


def _has_diverged(outcome: Outcome) -> bool:
    """An ensemble has if any member has, since its loss leaves that member out."""
    return any(each.get("status") == "diverged" for each in (outcome.summary, *outcome.summary.get("members", ())))


def _loss(outcome: Outcome) -> float:
    loss = outcome.summary.get("test", {}).get("loss")
    return math.inf if loss is None or _has_diverged(outcome) else loss
