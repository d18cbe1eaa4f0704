"""Why two sides' scores may show less than they seem to."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lockstep.core.equivalence import Verdict
from lockstep.core.errors import UserError
from lockstep.experiments.executors import Job, executor_for
from lockstep.experiments.running.fingerprints import source_of
from lockstep.experiments.running.manifest import bare
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.preflight import OWN_LOSS, what_is_tested
from lockstep.experiments.running.resuming import conditions_of, effective
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.logging import NoLogger
from lockstep.experiments.sweeps.verdict.side import Side, has_diverged
from lockstep.report.verdict_text import signed
from lockstep.runs.folder import RunFolder

log = logging.getLogger("lockstep.verdict")

_UNTRAINED = "untrained"  # the folder of the runs of no steps
# These change how a sample reaches the model, and not which samples are tested.
_PREPARATION = {"ignore", "categorical", "ids", "dates", "scaling", "shape", "context", "val_fraction", "train_tokens"}
_MEASURING = ("script.score", "script.val_score", "script.higher_is_better")
_SCORED_BY_THE_BATCH = (
    "The same untrained weights get another loss on batches of this size, so the two losses measure different things. "
    "If that is only noise, add verdict.allow_other_test=true."
)
_MID_SCHEDULE = (
    "train.max_steps stops a run before its rate has decayed, so these are stages of one schedule. "
    "For whole trainings, go across train.epochs or data.train_tokens."
)
_UNCHECKED = "The script could not be scored without training, so nothing shows that its score depends on the training."


def other_test(key: str, first: Config, second: Config) -> str | None:
    """What keeps two jobs that differ in this key from being scored on the same samples, in the same way."""
    assert first.verdict
    key = bare(key)
    if first.verdict.allow_other_test:
        return None
    if key in _MEASURING or (first.metric, first.custom_metric) != (second.metric, second.custom_metric):
        return "what is measured"
    ours, theirs = ((source_of(each.plain()), each.loss, each.objective) for each in (first, second))
    if ours == theirs:
        return None
    with_inputs = key.partition(".")[0] != "model" and key.removeprefix("data.") not in _PREPARATION
    tested, other = (what_is_tested(each, with_inputs) for each in (first, second))
    return next((name for name in tested if tested[name] != other[name]), None)


def check_same_test(key: str, first: Job, second: Job) -> None:
    if difference := other_test(key, first.config, second.config):
        raise UserError(
            f"{key}={first.point[key]} and {key}={second.point[key]} differ in {difference}, so their scores cannot "
            "be compared. If they do measure the same thing, add verdict.allow_other_test=true."
        )


def doubt_about_schedule(side: Side) -> str | None:
    """A gap widens as the rate decays. Only on a stream without an end does train.max_steps set the schedule."""
    if not side.jobs or side.config.schedule.name == "constant":
        return None
    return None if (RunFolder(side.jobs[0].path).data_info() or {}).get("endless") else _MID_SCHEDULE


class Evidence:
    """`key` is the one that is compared. Untrained models are scored as they are needed, once each."""

    def __init__(self, key: str, margin: float, folder: Path, caveats: set[str]) -> None:
        self._key = bare(key)
        self._margin = margin
        self._folder = folder / _UNTRAINED
        self._untrained_costs: dict[Side, float] = {}
        self._tried: set[Side] = set()
        self._caveats = caveats  # to which it adds

    def doubt(self, baseline: Side, candidate: Side) -> str | None:
        """Why the candidate's scores say nothing about what is being compared, if they do not."""
        if any(has_diverged(outcome.summary) for outcome in candidate.outcomes):
            return None
        if self._key in ("train.batch_size", "train.epochs") and candidate.costs() == baseline.costs():
            return f"{self._key} has changed nothing, as with a DataLoader or a stream that has its own."
        precisions = [side.summary.get("precision", {}) for side in (candidate, baseline)]
        group = self._key.partition(".")[0]
        compares_precisions = group == "precision" or precisions[0].get("name") != precisions[1].get("name")
        if compares_precisions and (missed := precisions[0].get("warning") or precisions[1].get("warning")):
            return missed
        if one_sample := _doubt_about_seeds(baseline, candidate):
            return one_sample
        if _may_score_by_the_batch(baseline.config, candidate.config):
            before, after = self._untrained(baseline), self._untrained(candidate)
            if abs(after - before) > self._margin * abs(before):
                return _SCORED_BY_THE_BATCH
        ours, theirs = baseline.outcomes, candidate.outcomes
        alike = [ours, theirs] if group in ("accelerator", "experiment") else [ours + theirs]
        return next(filter(None, map(_doubt_about_devices, alike)), None)

    def weighed(self, baseline: Side, candidate: Side, found: Verdict) -> Verdict:
        """A candidate is not the same if one that did not train at all would be."""
        if found.outcome != "same":
            return found
        if reason := _doubt_about_seeds(baseline) or _doubt_about_digits(baseline, candidate, self._margin):
            return replace(found, outcome="undecided", reason=reason)
        if "script" in baseline.summary and not self.can_hold_still(baseline):
            self._caveats.add(_UNCHECKED)
            return found
        trained = baseline.costs()[0]
        if abs(gap := (self._untrained(baseline) - trained) / abs(trained)) >= self._margin:
            return found
        reason = (
            f"The untrained model would be the same too, with a gap of {signed(gap)}. "
            "Train the baseline further or faster, or lower verdict.margin."
        )
        return replace(found, outcome="undecided", reason=reason)

    def can_hold_still(self, script: Side) -> bool:
        """A script may update its weights where that cannot be undone, or may fail if it has learnt nothing."""
        if script.summary["steps"] and script not in self._tried:
            self._tried.add(script)
            with suppress(UserError):
                self._untrained(script)
        return script in self._untrained_costs

    def _untrained(self, side: Side) -> float:
        if side not in self._untrained_costs:
            outcome = _run_untrained(side.config, self._folder / str(side.jobs[0].number))
            self._untrained_costs[side] = side.cost_in(outcome.summary)
        return self._untrained_costs[side]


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


def _may_score_by_the_batch(baseline: Config, job: Config) -> bool:
    """A loss of the user's is scored on batches like those of training, and may depend on their size."""
    assert job.verdict
    batches = {(each.train.batch_size, each.train.accumulate) for each in (baseline, job)}
    if len(batches) == 1 or job.verdict.allow_other_test:
        return False
    return bool(job.objective.target) or (RunFolder(Path(job.output_dir)).data_info() or {}).get("task") in OWN_LOSS


def _doubt_about_devices(outcomes: list[Outcome]) -> str | None:
    """With `accelerator=auto`, the jobs of two commands may have found different devices."""
    devices = sorted({conditions_of(RunFolder(outcome.folder)).get("device", "") for outcome in outcomes} - {""})
    return f"Its jobs have run on {' and '.join(devices)}. Name one as accelerator." if devices[1:] else None


def _doubt_about_seeds(*sides: Side) -> str | None:
    """Our own trainer leaves no doubt that the seed reaches the training."""
    script = sides[0].summary.get("script")
    if not script or any(len(set(side.costs())) > 1 for side in sides):
        return None
    return (
        f"Every seed gives the same score, so this is one sample: '{script['line']}'. "
        "Check that this is the score, that it has enough digits, and that the script uses its seed."
    )


def _doubt_about_digits(baseline: Side, candidate: Side, margin: float) -> str | None:
    """Whether the score moves in steps that are wider than the margin."""
    tolerated = margin * max(map(abs, baseline.costs() + candidate.costs()))
    if "script" in baseline.summary:  # which may print it without its trailing zeros, so the finest counts
        step = min(outcome.summary["script"]["resolution"] for outcome in baseline.outcomes + candidate.outcomes)
        cause, fix = f"is printed to the nearest {step:g}", "Print more digits"
    elif baseline.metric in ("accuracy", "f1"):
        step = 1 / baseline.summary["test"]["count"]
        cause, fix = f"moves by {step:.2%} with one test sample", "Test on more samples"
    else:
        return None
    return None if step <= tolerated else f"The score {cause}, which could hide a gap. {fix}, or raise verdict.margin."
