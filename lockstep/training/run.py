"""One job's share of a training: its members, its outcome and its files."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lockstep.core.pieces import Divided, gather_on_host, host_copy
from lockstep.core.trees import under
from lockstep.engines.engine import BY_REPLICA
from lockstep.runs.archive import Archive
from lockstep.runs.checkpoints import BEST, Checkpoint
from lockstep.tasks.task import Scores
from lockstep.training import results

Usage = Mapping[str, float | None]  # of time and memory, as the summary has it


@dataclass(frozen=True)
class Goal:
    metric: str = "accuracy"  # chooses the best weights, on the validation split
    higher_is_better: bool = True
    patience: int | None = None  # the validations without a better one after which the run stops
    min_accuracy: float | None = None  # on the test split, judged once at the end
    review: Callable[[int, dict[str, Tensor]], dict[str, Any]] | None = None  # final step, weights -> further results


@dataclass(frozen=True)
class _Best:
    scores: dict[str, Any]
    weights: dict[str, Divided]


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
        self._best: _Best | None = None
        self._since_best = 0  # validations
        self._saved_at = resumed.step if resumed else 0
        if resumed:
            self.faults = {int(member): fault for member, fault in resumed.notes["faults"].items()}
            if resumed.notes["best"]:
                weights = under(BEST, resumed.tensors)
                self._best = _Best(resumed.notes["best"], weights)
            self._since_best = resumed.notes.get("since_best", 0)
            self._check_patience()

    @property
    def size(self) -> int:
        return len(self._seeds)

    def stop(self, reason: str) -> None:
        """Have the run finish at the step that was just evaluated. The others of its stack go on."""
        self.stop_reason = reason

    def validate(self, step: int, scores: Mapping[str, Scores], weights: dict[str, Divided]) -> None:
        self._since_best = 0 if self._keep_if_best(step, scores, weights) else self._since_best + 1
        self._check_patience()

    def _check_patience(self) -> None:
        count = self._since_best
        if self._goal.patience and count >= self._goal.patience:
            self.stop(f"no better val {self._goal.metric} in {count} validation{'s' * (count > 1)}")

    def _keep_if_best(self, step: int, scores: Mapping[str, Scores], weights: dict[str, Divided]) -> bool:
        metric = self._goal.metric
        sign = 1 if self._goal.higher_is_better else -1
        score = scores["val"].vote[metric]
        if not (math.isfinite(score) and math.isfinite(scores["val"].vote["loss"])):
            return False
        if self._best and sign * score <= sign * self._best.scores["val"][metric]:
            return False
        kept = {split: of.headline for split, of in scores.items()}
        self._best = None  # whose memory the new one can take
        self._best = _Best({"step": step, **kept}, {name: host_copy(t) for name, t in weights.items()})
        return True

    def save(self, step: int, state: dict[str, Divided]) -> None:
        best = {BEST + name: tensor for name, tensor in self._best.weights.items()} if self._best else {}
        notes = {"faults": self.faults, "best": self._best and self._best.scores, "since_best": self._since_best}
        self.archive.save(Checkpoint(step, state | best, notes | {"fingerprint": self._data_fingerprint}))
        self._saved_at = step
        self.archive.summarize({"status": "running", "steps": step, **self._facts})

    def finish(self, step: int, usage: Usage, scores: Mapping[str, Scores], weights: dict[str, Divided]) -> None:
        outcome: dict[str, Any] = {split: results.in_full(of) for split, of in scores.items()}
        if "val" in scores:
            self._keep_if_best(step, scores, weights)
        if self.stop_reason:
            outcome["stopped_early"] = self.stop_reason
        if self._best:
            self._save_weights("best", gather_on_host(self._best.weights), step)
            outcome["best"] = self._best.scores
        whole = gather_on_host(weights)
        self._save_weights("model", whole, step)
        if self.size > 1:
            outcome["members"] = results.members(self._seeds, self.faults, scores)
        if self._goal.review:
            outcome |= self._goal.review(step, whole)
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
