"""Hands what an engine did to the runs that share it. An ordinary training has one run, a fused sweep many.

A run may end before the others do. Its members are then retired: they keep their rows, and nothing reads those again.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import psutil
import torch
from torch import Tensor

from lockstep.core.batch import Batch, EvalSplit
from lockstep.core.errors import describe
from lockstep.core.pieces import Divided, local_values
from lockstep.core.world import ALONE, World
from lockstep.engines.engine import Engine, finish_predicting
from lockstep.report.tables import show
from lockstep.tasks.classification import Classification
from lockstep.tasks.regression import Regression
from lockstep.tasks.task import Scores, Task
from lockstep.training.evaluation import EvalSamples, evaluate
from lockstep.training.run import Result, Run, Usage, brief, scored_state

_SECONDS_BETWEEN_READINGS = 0.05
log = logging.getLogger(__name__)

_FLUSH_SECONDS = 2.0
_WARNINGS = 10  # about diverged members; the summaries name them all


class ThroughputTimer:
    """Leaves out the first step, which compiles, and whatever happens while it is paused."""

    def __init__(self) -> None:
        self._samples = 0
        self._steps = 0
        self._since: float | None = None

    def count(self, samples: int) -> None:
        if self._since is None:
            self._since = time.perf_counter()
        else:
            self._samples += samples
            self._steps += 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._since is not None:
            self._since += time.perf_counter() - start

    def speed(self, steps: int) -> dict[str, float | None]:
        """As in the summary. `train_seconds` is what `steps` steps take at this speed, so it covers a resumed run."""
        if not self._steps or not self._since:
            return {"samples_per_second": None, "train_seconds": None}
        seconds = time.perf_counter() - self._since
        return {"samples_per_second": self._samples / seconds, "train_seconds": seconds * steps / self._steps}


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """Gives a function that says the peak since the block began, in bytes.

    On CUDA that is torch's count of its tensors. Elsewhere it is the resident memory of the process, which a thread
    reads: the system's own peak would be that of the largest job that the process has run.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device)
        return
    process = psutil.Process()
    peak = process.memory_info().rss
    ended = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not ended.wait(_SECONDS_BETWEEN_READINGS):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield lambda: peak
    finally:
        ended.set()
        watcher.join()


@dataclass(eq=False)
class Recorder:
    engine: Engine
    task: Task
    runs: Sequence[Run]  # of one size, which own the engine's members in order
    splits: Mapping[str, EvalSplit]  # any but `val` and `test` are scored only for what may be a run's result
    progress: Callable[[int, float], None]  # is told the step and the loss
    last: int
    peak_memory: Callable[[], int]
    trained_on: Callable[[int], Usage]
    world: World = ALONE

    def __post_init__(self) -> None:
        self._size = self.runs[0].size
        # Whether each member still counts: it has not diverged, and its run has not ended.
        self._alive = torch.tensor([k not in run.faults for run in self.runs for k in range(run.size)])
        self._groups = [slice(first, first + self._size) for first in range(0, len(self._alive), self._size)]
        self._lost = int((~self._alive).sum())
        self._scored: tuple[int, dict[str, list[Scores]]] = (-1, {})
        self._samples: EvalSamples | None = None
        self._clock = ThroughputTimer()
        self._flushed = time.monotonic()
        self._saved = time.monotonic()
        self.count = self._clock.count

    def _going(self, only_stopped: bool = False) -> Iterator[tuple[int, Run, slice]]:
        for index, run in enumerate(self.runs):
            if not run.ended and (run.stop_reason or not only_stopped):
                yield index, run, self._groups[index]

    def _usage(self, step: int) -> Usage:
        return self._clock.speed(step) | {"peak_memory_bytes": self.peak_memory(), **self.trained_on(step)}

    def check_divergence(self, batch_of: Callable[[int], Batch]) -> bool:
        """Note the members that have diverged since the last check, and say whether any is left."""
        diverged_at = self.engine.diverged_at().cpu()
        for member in (self._alive & (diverged_at > 0)).nonzero().flatten().tolist():
            step = int(diverged_at[member])
            causes = self.world.gather(self.engine.find_nonfinite(member, batch_of(step), step))
            self._lose(member, step, next(filter(None, causes), "a replay of the step found no layer at fault"))
        return bool(self._alive.any())

    def _lose(self, member: int, step: int, cause: str) -> None:
        run = self.runs[member // self._size]
        k = member % self._size
        self._alive[member] = False
        self._lost += 1
        run.faults[k] = f"Diverged at step {step}: {cause}."
        if len(self._alive) > 1 and self._lost <= _WARNINGS:
            log.warning(f"Member {k} of {run.name} is frozen and left out. {run.faults[k]}")
        if len(run.faults) == run.size:
            run.diverge(step, self._usage(step))

    def log(self, step: int, metrics: dict[str, Tensor]) -> None:
        """A run's row has the mean over its living members."""
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._flushed = time.monotonic()
            for run in self.runs:
                run.archive.flush()
        alive = self._alive.view(-1, self._size)
        values = torch.stack([value.float() for value in metrics.values()]).cpu().double().view(-1, *alive.shape)
        means = (values.where(alive, 0).sum(-1) / alive.sum(-1)).T.tolist()
        rows = [(run, dict(zip(metrics, means[index], strict=True))) for index, run, _ in self._going()]
        for run, row in rows:
            run.archive.record(step, row)
        self.progress(step, fmean(row["train/loss"] for _, row in rows))

    def _score(self, step: int, splits: Sequence[str], final: bool) -> list[dict[str, Scores]]:
        """Each run's scores by split. A step's are computed once. `final` ones also gather what a page shows."""
        known = self._scored[1] if self._scored[0] == step else {}
        for split in splits:
            if split not in known:
                predict = self.engine.predictor()
                batches = self.splits[split]
                samples = self._begin_samples() if final and split == "test" else None
                known[split] = evaluate(predict, self.task, batches, self._groups, self._alive, self.world, samples)
        self._scored = step, known
        return [{split: known[split][index] for split in splits} for index in range(len(self.runs))]

    def validation_scores(self, step: int) -> list[float]:
        """Each member's own value of the run's metric."""
        with self._clock.paused():
            found = self._score(step, ["val"], final=False)
        return [score for run, of in zip(self.runs, found, strict=True) for score in of["val"].members[run.goal.metric]]

    def _begin_samples(self) -> EvalSamples | None:
        task = self.task
        if isinstance(task, Classification | Regression):
            classes = len(task.classes) if isinstance(task, Classification) else 0
            self._samples = EvalSamples(self._alive.view(-1, self._size).clone(), classes)
        return self._samples

    def _exhibits(self) -> list[dict[str, Tensor]]:
        """What each run's page shows of the latest final scores. Only rank 0 gets any."""
        files: list[dict[str, Tensor]] = [{} for _ in self.runs]
        if not self._samples:
            return files
        (samples, *others) = self.world.gather(self._samples)
        predict = self.engine.predictor()
        try:
            if not self.world.rank:
                for other in others:
                    samples.merge(other)
                files = samples.tensors(lambda inputs: self.task.read_out(predict(inputs)))
        except Exception as error:  # a boundary shows the model inputs that it has never seen
            log.warning(f"The page will not show the predictions. {describe(error)}")
        finish_predicting(predict)
        return files

    def _results(self, step: int, in_full: bool) -> list[Result]:
        """Each run as it is now. Unless it is wanted `in_full`, with only the scores that a validation has."""
        scores = self._score(step, list(self.splits) if in_full else ["val", "test"], final=in_full)
        exhibits = self._exhibits() if in_full else [{} for _ in self.runs]
        weights = self.engine.own_weights()
        state = scored_state(self.engine.own_state(), weights)
        return [
            Result(step, scores[index], _of(weights, members), _of(state, members), exhibits[index])
            for index, members in enumerate(self._groups)
        ]

    def _validate(self, step: int, scores: Sequence[Mapping[str, Scores]]) -> None:
        better = {run for index, run, _ in self._going() if run.is_best(scores[index]["val"])}
        found = self._results(step, in_full=any(run.goal.restores_best for run in better)) if better else []
        for index, run, _ in self._going():
            run.validate(found[index] if run in better else None)

    def evaluate(self, step: int) -> None:
        with self._clock.paused():
            splits = [split for split in ("val", "test") if split in self.splits]
            may_be_result = step == self.last or any(run.goal.restores_best for _, run, _ in self._going())
            scores = self._score(step, splits, final=may_be_result)
            for index, run, _ in self._going():
                run.archive.record(step, brief(scores[index]))
            if "val" in splits:
                self._validate(step, scores)
            going = [scores[index] for index, _, _ in self._going()]
            lines = [f"{split} {_mean_headline([of[split] for of in going])}" for split in splits]
            log.info(f"step {step}: {'; '.join(lines)}{f' (mean of {len(going)} jobs)' if len(going) > 1 else ''}")

    def is_overdue(self, minutes: float | None) -> bool:
        """Whether so long has passed since the last checkpoint, or the start."""
        return minutes is not None and time.monotonic() - self._saved >= 60 * minutes

    def save(self, step: int, only_stopped: bool = False) -> None:
        with self._clock.paused():
            state = self.engine.own_state()
            weights = [local_values(tensor) for name, tensor in state.items() if name.startswith("weights/")]
            rows = [w.reshape(len(self._alive), -1) for w in weights if w.itemsize > 1 and w.numel()]
            overflows = sum((~row.isfinite().all(1).cpu() for row in rows), torch.zeros(len(self._alive)))
            sound = self._alive & (self.world.sum(overflows) == 0)
            for _, run, members in self._going(only_stopped):
                if sound[members].any():  # an update that overflowed shows in the loss only a step later
                    run.save(step, _of(state, members))
        if not only_stopped:
            self._saved = time.monotonic()

    def interrupt(self, step: int) -> None:
        usage = self._usage(step)
        for _, run, _ in self._going():
            run.end("interrupted", step, usage)

    def finish_stopped(self, step: int) -> bool:
        """Finish the runs that are to stop early, just as if this were their last step. Say whether any is left."""
        if stopped := [run for _, run, _ in self._going(only_stopped=True)]:
            if len(self.runs) > 1:
                more = f" and {len(stopped) - 1} more" if stopped[1:] else ""
                log.info(f"step {step}: stopping {stopped[0].name}{more}: {stopped[0].stop_reason}")
            self._scored = (-1, {})  # which has gathered nothing for a page
            self.finish(step, only_stopped=True)
        return bool(self._alive.any())

    def finish(self, step: int, only_stopped: bool = False) -> None:
        usage = self._usage(step)
        with self._clock.paused():
            # No later loss would show what the last update did.
            scores = self._score(step, ["test"], final=True)
            for index, _, members in self._going(only_stopped):
                for member, loss in enumerate(scores[index]["test"].members["loss"], members.start):
                    if self._alive[member] and not math.isfinite(loss):
                        self._lose(member, step, "the test loss is not finite")
                        self._scored = (-1, {})
            scores = self._score(step, list(self.splits), final=True)
            for index, run, _ in self._going(only_stopped):
                run.archive.record(step, brief(scores[index]))
        self.save(step, only_stopped)
        with self._clock.paused():
            found = self._results(step, in_full=True)
            for index, run, members in self._going(only_stopped):
                run.finish(found[index], usage)
                self._alive[members] = False
                self.engine.retire(range(members.start, members.stop))


def _mean_headline(scores: Sequence[Scores]) -> str:
    return ", ".join(f"{key} {show(key, fmean(of.vote[key] for of in scores))}" for key in scores[0].headline)


def _of(tensors: dict[str, Divided], members: slice) -> dict[str, Divided]:
    """Take some members' rows. A sharded tensor always belongs to a lone member, and is left whole."""
    return {name: tensor[members] if isinstance(tensor, Tensor) else tensor for name, tensor in tensors.items()}
