"""One job's share of a training: its members, its outcome and its files."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import InitVar, asdict, dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from lockstep.core.pieces import Divided, gather_on_host, host_copy
from lockstep.core.trees import under
from lockstep.engines.engine import BY_REPLICA, DELAYED_SCALES, MODEL_STATE
from lockstep.runs.archive import Archive
from lockstep.runs.checkpoints import BEST, Checkpoint
from lockstep.tasks.task import Scores

Usage = Mapping[str, float | None]  # of time, memory and data, as the summary has it
_EXHIBITS = "exhibits/"  # before the names of what the page shows, among a checkpoint's best weights
_STATE = "state/"  # before the names of these entries, among a checkpoint's best weights


@dataclass(frozen=True)
class Goal:
    metric: str = "accuracy"  # chooses the best weights, on the validation split
    higher_is_better: bool = True
    patience: int | None = None  # the validations without a better one after which the run stops
    min_accuracy: float | None = None  # on the test split, judged once at the end
    restores_best: bool = False  # whether the best weights are the result, and not the last
    review: Callable[[int, dict[str, Tensor]], dict[str, Any]] | None = None  # step, weights -> further results


@dataclass(frozen=True)
class Result:
    """A run's members at one step."""

    step: int
    scores: Mapping[str, Scores]  # by split
    weights: dict[str, Divided]
    state: dict[str, Divided]  # that the scores depend on too
    exhibits: dict[str, Tensor] = field(default_factory=dict)  # for the page
    faults: dict[int, str] = field(default_factory=dict)

    def tensors(self) -> dict[str, Divided]:
        parts: dict[str, Mapping[str, Divided]] = {"": self.weights, _STATE: self.state, _EXHIBITS: self.exhibits}
        return {BEST + prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}

    def notes(self) -> dict[str, Any]:
        whole = {"scores": {split: asdict(of) for split, of in self.scores.items()}, "faults": self.faults}
        return {"best": self.headline, "best_in_full": whole}

    @property
    def is_whole(self) -> bool:
        """Not if it comes from a checkpoint that kept only the best weights and their headline."""
        return "count" in self.scores["test"].vote

    @property
    def headline(self) -> dict[str, Any]:
        return {"step": self.step} | {split: self.scores[split].headline for split in ("val", "test")}

    @classmethod
    def best_of(cls, checkpoint: Checkpoint) -> "Result":
        whole = checkpoint.notes["best_in_full"]
        tensors: dict[str, Any] = under(BEST, checkpoint.tensors)
        return cls(
            checkpoint.notes["best"]["step"],
            {split: Scores(**of) for split, of in whole["scores"].items()},
            {name: tensor for name, tensor in tensors.items() if not name.startswith((_STATE, _EXHIBITS))},
            under(_STATE, tensors),
            under(_EXHIBITS, tensors),
            _by_member(whole["faults"]),
        )


def _by_member(faults: Mapping[str, str]) -> dict[int, str]:
    return {int(member): fault for member, fault in faults.items()}


@dataclass(eq=False)
class Run:
    name: str
    archive: Archive
    seeds: Sequence[int]
    goal: Goal
    facts: dict[str, Any]  # which go into the summary as they are
    resumed: InitVar[Checkpoint | None]
    data_fingerprint: str
    faults: dict[int, str] = field(default_factory=dict)  # why each diverged member did
    stop_reason: str | None = None  # once it is to finish at the step that was just evaluated
    ended: bool = False

    def __post_init__(self, resumed: Checkpoint | None) -> None:
        self._best: Result | None = None
        self._since_best = 0  # validations
        self._saved_at = resumed.step if resumed else 0
        if resumed:
            self.faults = _by_member(resumed.notes["faults"])
            self._best = Result.best_of(resumed) if resumed.notes["best"] else None
            self._since_best = resumed.notes["since_best"]
            self._check_patience()

    @property
    def size(self) -> int:
        return len(self.seeds)

    def is_best(self, val: Scores) -> bool:
        metric = self.goal.metric
        sign = 1 if self.goal.higher_is_better else -1
        if not (math.isfinite(val.vote[metric]) and math.isfinite(val.vote["loss"])):
            return False
        return not self._best or sign * val.vote[metric] > sign * self._best.scores["val"].vote[metric]

    def validate(self, best: Result | None) -> None:
        """Count a validation, with its result if that `is_best`."""
        if best:
            self._keep(best)
        self._since_best = 0 if best else self._since_best + 1
        self._check_patience()

    def _check_patience(self) -> None:
        count = self._since_best
        if self.goal.patience and count >= self.goal.patience:
            self.stop_reason = f"no better val {self.goal.metric} in {count} validation{'s' * (count > 1)}"

    def _keep(self, best: Result) -> None:
        self._best = None  # whose memory the new one can take
        weights, state = ({name: host_copy(t) for name, t in part.items()} for part in (best.weights, best.state))
        exhibits = best.exhibits if self.goal.restores_best else {}
        self._best = Result(best.step, best.scores, weights, state, exhibits, dict(self.faults))

    def save(self, step: int, state: dict[str, Divided]) -> None:
        notes = {"faults": self.faults, "since_best": self._since_best, "fingerprint": self.data_fingerprint}
        notes |= self._best.notes() if self._best else {"best": None}
        self.archive.save(Checkpoint(step, state | (self._best.tensors() if self._best else {}), notes))
        self._saved_at = step
        self.archive.summarize({"status": "running", "steps": step, **self.facts})

    def finish(self, last: Result, usage: Usage) -> None:
        step = last.step
        if "val" in last.scores and self.is_best(last.scores["val"]):
            self._keep(last)
        result = self._best if self._best and self.goal.restores_best else replace(last, faults=self.faults)
        scores = result.scores
        outcome: dict[str, Any] = {split: in_full(of) for split, of in scores.items()}
        if self.stop_reason:
            outcome["stopped_early"] = self.stop_reason
        if result.exhibits:
            self.archive.save_samples(result.exhibits)
        if self._best:
            self._save_weights("best", gather_on_host(self._best.weights), step)
            outcome["best"] = self._best.headline
        whole = gather_on_host(result.weights)
        self._save_weights("model", whole, step)
        for stem, of in (("best", self._best), ("model", result)):
            if of and of.is_whole and (of.state or last.state):
                self.archive.save_weights(f"{stem}.state", gather_on_host(of.state), step)
                outcome.setdefault("state_files", []).append(f"{stem}.state")
        if self.goal.restores_best:
            outcome["result_step"] = result.step
        if self.size > 1:
            outcome["members"] = _members(self.seeds, result.faults, scores)
        if self.goal.review:
            outcome |= self.goal.review(result.step, whole)
        gate = self.goal.min_accuracy
        if gate is not None and (accuracy := scores["test"].vote["accuracy"]) < gate:
            error = f"The test accuracy of {accuracy:.2%} is below train.min_accuracy, {gate:.2%}."
            self.end("failed", step, usage, error=error, **outcome)
        else:
            self.end("finished", step, usage, **outcome)

    def diverge(self, step: int, usage: Usage) -> None:
        fault = self.faults[min(self.faults)]
        error = f"Every member diverged. Member 0: {fault}" if self.size > 1 else fault
        kept = f" The checkpoint of step {self._saved_at} is kept." if self._saved_at else ""
        where = ", in another output_dir" if self._saved_at else ""
        advice = f"Try a lower optimizer.lr, or train.clip_norm=1{where}."
        self.end("diverged", step, usage, error=f"{error}{kept} {advice}")

    def fail(self, status: str, error: str) -> None:
        """End for a reason outside the training, at the last step that was saved."""
        self.ended = True
        self.archive.summarize({"status": status, "error": error, "steps": self._saved_at, **self.facts})

    def end(self, status: str, step: int, usage: Usage, **outcome: Any) -> None:
        self.archive.flush()
        self.archive.summarize({"status": status, "steps": step, **usage, **self.facts, **outcome})
        self.ended = True

    def _save_weights(self, stem: str, weights: dict[str, Tensor], step: int) -> None:
        plain = weights if self.size > 1 else {name: tensor[0] for name, tensor in weights.items()}
        if copies := {name.removeprefix(BY_REPLICA): t for name, t in plain.items() if name.startswith(BY_REPLICA)}:
            self.archive.save_weights(f"{stem}.replicas", copies, step)
        self.archive.save_weights(stem, {name: t for name, t in plain.items() if not name.startswith(BY_REPLICA)}, step)


def is_scored(name: str, weights: Collection[str]) -> bool:
    """Whether scores depend on this entry of an engine's state, although the model's `state_dict` lacks it."""
    return name == MODEL_STATE or (name.startswith("buffers/") and name.partition("/")[2] not in weights)


def scored_state(state: Mapping[str, Divided], weights: Collection[str]) -> dict[str, Divided]:
    """The attributes that training has changed, the buffers that are not persistent, and delayed FP8's scales."""
    is_delayed = "history/amaxes" in state and state["history/amaxes"].shape.numel() > 0
    return {name: t for name, t in state.items() if is_scored(name, weights) or (is_delayed and name == DELAYED_SCALES)}


def brief(scores: Mapping[str, Scores]) -> dict[str, float]:
    return {f"{split}/{key}": value for split, of in scores.items() for key, value in of.headline.items()}


def in_full(scores: Scores) -> dict[str, Any]:
    return scores.vote | {f"member_{key}": _spread(each) for key, each in scores.members.items() if len(each) > 1}


def _members(seeds: Sequence[int], faults: Mapping[int, str], scores: Mapping[str, Scores]) -> list[dict[str, Any]]:
    def one(k: int) -> dict[str, Any]:
        if k in faults:
            return {"status": "diverged", "error": faults[k]}
        own = {split: {key: each[k] for key, each in of.members.items()} for split, of in scores.items()}
        return {"status": "finished", **own}

    return [{"seed": seed, **one(k)} for k, seed in enumerate(seeds)]


def _spread(values: list[float]) -> dict[str, float]:
    counted = np.array([value for value in values if not math.isnan(value)] or [math.nan])
    return {"mean": float(counted.mean()), "std": float(counted.std(ddof=1)) if len(counted) > 1 else math.nan}
