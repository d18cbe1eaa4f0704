"""All writing of a run's results. Every rank tracks the same results, and only rank 0 writes them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from lockstep.core.files import append, to_json, write_atomically
from lockstep.core.serialization import on_host
from lockstep.core.world import ALONE, World
from lockstep.runs.checkpoints import Checkpoint, checked_header, save_checkpoint, write_tensors
from lockstep.runs.folder import PAGE, RunFolder
from lockstep.runs.loggers import Logger


class Archive:
    """What the ranks other than 0 get: it writes nothing but their own shards of a checkpoint."""

    def __init__(self, path: Path, world: World) -> None:
        self._path = path
        self._world = world

    def record(self, step: int, values: dict[str, float]) -> None:
        """Add to a step's row of metrics."""

    def flush(self) -> None:
        """Write the rows so far."""

    def save(self, checkpoint: Checkpoint) -> None:
        self.flush()
        save_checkpoint(self._path, checkpoint, self._world)

    def save_weights(self, stem: str, weights: dict[str, Tensor], step: int) -> None:
        """`step` is that at which the run has ended."""

    def save_samples(self, exhibits: dict[str, Tensor]) -> None: ...

    def summarize(self, summary: dict[str, Any]) -> None:
        """Write summary.json. Any status but `running` ends the run."""


class FolderArchive(Archive):
    def __init__(self, folder: RunFolder, resumed_at: int, logger: Logger | None = None, world: World = ALONE) -> None:
        super().__init__(folder.path, world)
        self._folder = folder
        self._logger = logger
        self._metrics = folder.path / "metrics.jsonl"  # one row a step, each step once
        self._rows: dict[int, dict[str, float]] = {}  # since the last flush
        self._first_unsent = resumed_at and resumed_at + 1
        self._written = self._drop_rows_after(resumed_at)
        (folder.path / "exhibits.safetensors").unlink(missing_ok=True)

    def _drop_rows_after(self, last: int) -> int:
        """Those steps will be taken again. Gives the last step that keeps its row."""
        lines = self._metrics.read_bytes().splitlines(keepends=True) if last and self._metrics.exists() else []
        kept = {}
        for line in lines:
            with suppress(ValueError):  # a kill cut it short
                if (step := json.loads(line)["step"]) <= last:
                    kept[step] = line
        write_atomically(self._metrics, b"".join(kept.values()))
        return max(kept, default=-1)

    def record(self, step: int, values: dict[str, float]) -> None:
        self._rows.setdefault(step, {}).update(values)

    def flush(self) -> None:
        """A row that is written takes no further values."""
        if new := {step: row for step, row in self._rows.items() if step > self._written}:
            self._written = max(new)
            append(self._metrics, "".join(to_json({"step": step, **row}) for step, row in new.items()))
        self._send()

    def save_weights(self, stem: str, weights: dict[str, Tensor], step: int) -> None:
        tensors = on_host(weights)
        write_tensors(self._folder.weights(stem), tensors, checked_header(tensors) | {"step": str(step)})

    def save_samples(self, exhibits: dict[str, Tensor]) -> None:
        write_tensors(self._folder.path / "exhibits.safetensors", on_host(exhibits))

    def summarize(self, summary: dict[str, Any]) -> None:
        has_ended = summary["status"] != "running"
        if has_ended:  # a page that was asked for on the way is out of date
            (self._folder.path / PAGE).unlink(missing_ok=True)
        self._folder.summarize(summary)
        if self._logger and has_ended:
            self._send()
            self._logger.close(summary)

    def _send(self) -> None:
        for step, row in self._rows.items():
            if self._logger and step >= self._first_unsent:
                self._logger.log(step, row)
        self._rows = {}
