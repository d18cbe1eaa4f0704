"""One job's share of a training: its members, its outcome and its files."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import Tensor

from lockstep.core.pieces import Divided, gather_on_host, host_copy
from lockstep.core.trees import under
from lockstep.engines.engine import BY_REPLICA
from lockstep.runs.archive import Archive
from lockstep.runs.checkpoints import BEST, Checkpoint
from lockstep.tasks.task import Scores
from lockstep.training import results
from lockstep.training.scored_state import STATE

Usage = Mapping[str, float | None]  # of time and memory, as the summary has it
_EXHIBITS = "exhibits/"  # before the names of what the page shows, among a checkpoint's best weights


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
        parts: dict[str, Mapping[str, Divided]] = {"": self.weights, STATE: self.state, _EXHIBITS: self.exhibits}
        return {BEST + prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}

    def notes(self) -> dict[str, Any]:
        in_full = {"scores": {split: asdict(of) for split, of in self.scores.items()}, "faults": self.faults}
        return {"best": self.headline} | ({"best_in_full": in_full} if self.is_whole else {})

    @property
    def is_whole(self) -> bool:
        """Not if it comes from a checkpoint that kept only the best weights and their headline."""
        return "count" in self.scores["test"].vote

    @property
    def headline(self) -> dict[str, Any]:
        return {"step": self.step} | {split: self.scores[split].headline for split in ("val", "test")}

    @classmethod
    def best_of(cls, checkpoint: Checkpoint) -> "Result":
        best = checkpoint.notes["best"]
        headlines = {split: {"vote": best[split], "members": dict.fromkeys(best[split])} for split in ("val", "test")}
        in_full = checkpoint.notes.get("best_in_full", {"scores": headlines, "faults": {}})
        tensors: dict[str, Any] = under(BEST, checkpoint.tensors)
        return cls(
            best["step"],
            {split: Scores(**of) for split, of in in_full["scores"].items()},
            {name: tensor for name, tensor in tensors.items() if not name.startswith((STATE, _EXHIBITS))},
            under(STATE, tensors),
            under(_EXHIBITS, tensors),
            _by_member(in_full["faults"]),
        )


def _by_member(faults: Mapping[str, str]) -> dict[int, str]:
    return {int(member): fault for member, fault in faults.items()}


class Run:
    def __init__(
        self,
        name: str,
        archive: Archive,
        seeds: Sequence[int],
        goal: Goal,
        facts: dict[str, Any],
        resumed: Checkpoint | None,
        data_fingerprint: str,
    ) -> None:
        """`facts` go into the summary as they are."""
        self._data_fingerprint = data_fingerprint
        self.name = name
        self.archive = archive
        self._seeds = seeds
        self._goal = goal
        self._facts = facts
        self.faults: dict[int, str] = {}  # why each diverged member did
        self.stop_reason: str | None = None  # once it is to finish before the last step
        self.ended = False
        self._best: Result | None = None
        self._since_best = 0  # validations
        self._saved_at = resumed.step if resumed else 0
        if resumed:
            self.faults = _by_member(resumed.notes["faults"])
            self._best = Result.best_of(resumed) if resumed.notes["best"] else None
            self._since_best = resumed.notes.get("since_best", 0)
            self._check_patience()

    @property
    def size(self) -> int:
        return len(self._seeds)

    @property
    def metric(self) -> str:
        return self._goal.metric

    @property
    def restores_best(self) -> bool:
        return self._goal.restores_best

    def stop(self, reason: str) -> None:
        """Have the run finish at the step that was just evaluated. The others of its stack go on."""
        self.stop_reason = reason

    def is_best(self, val: Scores) -> bool:
        metric = self._goal.metric
        sign = 1 if self._goal.higher_is_better else -1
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
        if self._goal.patience and count >= self._goal.patience:
            self.stop(f"no better val {self._goal.metric} in {count} validation{'s' * (count > 1)}")

    def _keep(self, best: Result) -> None:
        self._best = None  # whose memory the new one can take
        weights, state = ({name: host_copy(t) for name, t in part.items()} for part in (best.weights, best.state))
        exhibits = best.exhibits if self.restores_best else {}
        self._best = Result(best.step, best.scores, weights, state, exhibits, dict(self.faults))

    def save(self, step: int, state: dict[str, Divided]) -> None:
        notes = {"faults": self.faults, "since_best": self._since_best, "fingerprint": self._data_fingerprint}
        notes |= self._best.notes() if self._best else {"best": None}
        self.archive.save(Checkpoint(step, state | (self._best.tensors() if self._best else {}), notes))
        self._saved_at = step
        self.archive.summarize({"status": "running", "steps": step, **self._facts})

    def finish(self, last: Result, usage: Usage) -> None:
        step = last.step
        if "val" in last.scores and self.is_best(last.scores["val"]):
            self._keep(last)
        result = self._best if self._best and self.restores_best else replace(last, faults=self.faults)
        scores = result.scores
        outcome: dict[str, Any] = {split: results.in_full(of) for split, of in scores.items()}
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
        if self.restores_best:
            outcome["result_step"] = result.step
        if self.size > 1:
            outcome["members"] = results.members(self._seeds, result.faults, scores)
        if self._goal.review:
            outcome |= self._goal.review(result.step, whole)
        gate = self._goal.min_accuracy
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
        self.archive.summarize({"status": status, "error": error, "steps": self._saved_at, **self._facts})

    def end(self, status: str, step: int, usage: Usage, **outcome: Any) -> None:
        self.archive.flush()
        self.archive.summarize({"status": status, "steps": step, **usage, **self._facts, **outcome})
        self.ended = True

    def _save_weights(self, stem: str, weights: dict[str, Tensor], step: int) -> None:
        plain = weights if self.size > 1 else {name: tensor[0] for name, tensor in weights.items()}
        if copies := {name.removeprefix(BY_REPLICA): t for name, t in plain.items() if name.startswith(BY_REPLICA)}:
            self.archive.save_weights(f"{stem}.replicas", copies, step)
        self.archive.save_weights(stem, {name: t for name, t in plain.items() if not name.startswith(BY_REPLICA)}, step)
