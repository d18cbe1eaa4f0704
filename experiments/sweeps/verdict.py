"""A verdict: a sweep over one key, which adds seeds until each candidate is decided against the baseline."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from lockstep.core.equivalence import FIRST_LOOK, Verdict, decide
from lockstep.core.errors import UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.experiments.executors import Job, executor_for
from lockstep.experiments.running.fingerprints import code_changes, source_of
from lockstep.experiments.running.manifest import Point, bare
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.preflight import OWN_LOSS, what_is_tested
from lockstep.experiments.running.resuming import conditions_of, effective
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.logging import NoLogger
from lockstep.experiments.sweeps.script_evidence import doubt_about_digits, doubt_about_seeds, may_save_to_one_place
from lockstep.report.verdict_text import VERDICT_FILE, signed, with_interval
from lockstep.runs.folder import FORMAT_VERSION, RunFolder

log = logging.getLogger("lockstep.verdict")

_SEEDS_FOR_SAME = 5  # three that agree would pass, half of the time, a candidate that fails on one seed in five
_UNTRAINED = "untrained"  # the folder of the runs of no steps
# These change how a sample reaches the model, and not which samples are tested.
_PREPARATION = {"ignore", "categorical", "ids", "dates", "scaling", "shape", "context", "val_fraction", "train_tokens"}
_SCORED_BY_THE_BATCH = (
    "The same untrained weights get another loss on batches of this size, so the two losses measure different things. "
    "If that is only noise, add verdict.allow_other_test=true."
)
_UNCHECKED = "The script could not be scored without training, so nothing shows that its score depends on the training."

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


class Comparison:
    """The jobs of a verdict, and what is known from them so far. The first of the key's values is the baseline."""

    def __init__(self, key: str, values: Sequence[str], seeds: range, margin: float, folder: Path) -> None:
        self._key = key
        self._values = values
        self._seeds = seeds
        self._margin = margin
        self._folder = folder
        self._jobs: dict[str, list[Job]] = {value: [] for value in self._values}  # by value, and then by seed
        self._outcomes: dict[str, list[Outcome]] = {value: [] for value in self._values}
        self._verdicts: dict[str, Verdict] = {}
        self._untrained_losses: dict[str, float] = {}
        self._has_tried_untrained = False
        self._edited: set[str] = set()  # what has changed since a job ran it, and was allowed to
        self._caveats: set[str] = set()

    def run(self, jobs_at: Callable[[Iterable[Point]], list[Job]], run: Callable[[list[Job]], list[Outcome]]) -> None:
        """`jobs_at` makes the jobs of some points, and `run` tells how jobs end."""

        def note(jobs: list[Job]) -> None:
            for job, outcome in zip(jobs, run(jobs), strict=True):
                self._edited.update(code_changes(RunFolder(job.path), job.config))
                self._jobs[job.point[self._key]].append(job)
                self._outcomes[job.point[self._key]].append(outcome)

        def train(values: Sequence[str], seeds: int) -> dict[str, list[float]]:
            new = self._seeds[len(self._jobs[values[0]]) : seeds]
            jobs = jobs_at({self._key: value, "seed": str(seed)} for seed in new for value in values)
            if new.start == self._seeds.start:
                _check_same_test(self._key, {job.point[self._key]: job.config for job in jobs[: len(values)]})
                if may_save_to_one_place(jobs[0].config):  # where the untrained weights must not be the last
                    note([jobs.pop(0)])
                    if not self._obstacle(values[0]):
                        self._can_hold_still()
            note(jobs)
            return self._comparable_losses(values)

        for found in add_seeds(self._values, train, self._margin, len(self._seeds)):
            found = {value: self._with_evidence(value, own) for value, own in found.items()}
            self._verdicts |= found
            self.write("running")
            log.info("")
            for value, own in found.items():
                gap = with_interval(own.gap, own.interval)
                outcome = "the same" if own.outcome == "same" else own.outcome
                log.info(f"After {len(own.gaps)} seeds, {self._key}={value} is {outcome}: {gap}")

    def _comparable_losses(self, values: Sequence[str]) -> dict[str, list[float]]:
        losses = {value: self._losses(value) for value in values if not self._obstacle(value)}
        for value in list(losses) if values[0] in losses else ():
            if reason := self._doubt(value):
                seen = decide(losses[values[0]], losses.pop(value), self._margin, max_seeds=len(self._seeds))
                self._verdicts[value] = replace(seen, outcome="undecided", more_seeds=None, reason=reason)
        return losses

    def _losses(self, value: str) -> list[float]:
        return list(map(_loss, self._outcomes[value]))

    def _with_evidence(self, value: str, found: Verdict) -> Verdict:
        """A candidate is not the same if one that did not train at all would be."""
        if found.outcome != "same":
            return found
        baseline = self._outcomes[self._values[0]]
        if reason := doubt_about_seeds(baseline) or doubt_about_digits(baseline + self._outcomes[value], self._margin):
            return replace(found, outcome="undecided", reason=reason)
        if "script" in baseline[0].summary and not self._can_hold_still():
            self._caveats.add(_UNCHECKED)
            return found
        trained = self._losses(self._values[0])[0]
        if abs(gap := (self._untrained(self._values[0]) - trained) / abs(trained)) >= self._margin:
            return found
        reason = (
            f"The untrained model would be the same too, with a gap of {signed(gap)}. "
            "Train the baseline further or faster, or lower verdict.margin."
        )
        return replace(found, outcome="undecided", reason=reason)

    def _can_hold_still(self) -> bool:
        """A script may update its weights where that cannot be undone, or may fail if it has learnt nothing."""
        baseline = self._values[0]
        if self._outcomes[baseline][0].summary["steps"] and not self._has_tried_untrained:
            self._has_tried_untrained = True
            with suppress(UserError):
                self._untrained(baseline)
        return baseline in self._untrained_losses

    def _untrained(self, value: str) -> float:
        if value not in self._untrained_losses:
            job = self._jobs[value][0]
            folder = self._folder / _UNTRAINED / str(job.number)
            self._untrained_losses[value] = _loss(_run_untrained(job.config, folder))
        return self._untrained_losses[value]

    def _doubt(self, value: str) -> str | None:
        """Why this candidate's losses say nothing about what is being compared, if they do not."""
        baseline = self._values[0]
        ours, theirs = self._outcomes[baseline], self._outcomes[value]
        if value == baseline or not theirs or any(map(_has_diverged, theirs)):
            return None
        if bare(self._key) in ("train.batch_size", "train.epochs") and self._losses(value) == self._losses(baseline):
            return f"{bare(self._key)} has changed nothing, as with a DataLoader or a stream that has its own."
        precisions = [outcomes[0].summary.get("precision", {}) for outcomes in (theirs, ours)]
        group = bare(self._key).partition(".")[0]
        compares_precisions = group == "precision" or precisions[0].get("name") != precisions[1].get("name")
        if compares_precisions and (missed := precisions[0].get("warning") or precisions[1].get("warning")):
            return missed
        if one_sample := doubt_about_seeds(ours, theirs):
            return one_sample
        if _may_score_by_the_batch(bare(self._key), self._jobs[value][0].config):
            before, after = self._untrained(baseline), self._untrained(value)
            if abs(after - before) > self._margin * abs(before):
                return _SCORED_BY_THE_BATCH
        sides = [ours, theirs] if group in ("accelerator", "experiment") else [ours + theirs]
        return next(filter(None, map(_doubt_about_devices, sides)), None)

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
            "caveats": sorted([*edits, *self._caveats]),
            "script": any("script" in outcome.summary for outcome in self._outcomes[baseline]),
        }
        write_atomically(self._folder / VERDICT_FILE, to_json(report, indent=2))

    def _trainings(self, value: str) -> dict[str, Any]:
        return {
            "overrides": [f"{self._key}={value}"],
            "jobs": [job.number for job in self._jobs[value]],
            "losses": list(map(_score, self._outcomes[value])),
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


def _check_same_test(key: str, configs: Mapping[str, Config]) -> None:
    """Refuse to compare losses that are of other samples, or that measure something else. `configs` are by value."""
    (baseline, first), *candidates = configs.items()
    assert first.verdict
    key = bare(key)
    if key in ("script.score", "script.higher_is_better") and not first.verdict.allow_other_test:
        raise UserError(f"{key} changes what is measured, and not the training. Give it one value.")
    for value, config in () if first.verdict.allow_other_test else candidates:
        if source_of(config.plain()) != source_of(first.plain()) or (config.loss, config.objective) != (
            first.loss,
            first.objective,
        ):
            with_inputs = key.partition(".")[0] != "model" and key.removeprefix("data.") not in _PREPARATION
            ours, theirs = (what_is_tested(each, with_inputs) for each in (first, config))
            if differing := [name for name in ours if ours[name] != theirs[name]]:
                raise UserError(
                    f"{key}={baseline} and {key}={value} differ in {differing[0]}, so their losses cannot be compared. "
                    "If they do measure the same thing, add verdict.allow_other_test=true."
                )


def _may_score_by_the_batch(key: str, job: Config) -> bool:
    """A loss of the user's is scored on batches like those of training, and may depend on their size."""
    assert job.verdict
    if key not in ("train.batch_size", "train.accumulate") or job.verdict.allow_other_test:
        return False
    return bool(job.objective.target) or (RunFolder(Path(job.output_dir)).data_info() or {}).get("task") in OWN_LOSS


def _run_untrained(job: Config, folder: Path) -> Outcome:
    """The scores with which a job began, from a run of no steps in `folder`."""
    config = effective(job)
    train = config.train.model_copy(update={"max_steps": 0, "min_accuracy": None, "compile": False})
    config = config.model_copy(update={"train": train, "output_dir": str(folder), "logger": NoLogger(name="none")})
    log.info("\nScoring the untrained model")
    executor_for(config).run([Job(config)])
    outcome = Outcome.read(folder)
    if outcome.status not in ("finished", "diverged"):
        raise UserError(f"The untrained model could not be scored in {folder}. {outcome.summary.get('error', '')}")
    return outcome


def _doubt_about_devices(outcomes: Sequence[Outcome]) -> str | None:
    """With `accelerator=auto`, the jobs of two commands may have found different devices."""
    devices = sorted({conditions_of(RunFolder(outcome.folder)).get("device", "") for outcome in outcomes} - {""})
    return f"Its jobs have run on {' and '.join(devices)}. Name one as accelerator." if devices[1:] else None


def _has_diverged(outcome: Outcome) -> bool:
    """An ensemble has if any member has, since its loss leaves that member out."""
    return any(each.get("status") == "diverged" for each in (outcome.summary, *outcome.summary.get("members", ())))


def _loss(outcome: Outcome) -> float:
    """Less is better, so a script's accuracy is negated."""
    score = _score(outcome)
    return outcome.cost_of(score) if outcome.metric == "loss" and math.isfinite(score) else score


def _score(outcome: Outcome) -> float:
    loss = outcome.summary.get("test", {}).get("loss")
    return math.inf if loss is None or _has_diverged(outcome) else loss
