"""All writing of a run's results. Every rank tracks the same results, and only rank 0 writes them."""

from pathlib import Path
from typing import Any

from torch import Tensor

from lockstep.core.serialization import on_host
from lockstep.core.world import ALONE, World
from lockstep.runs import tensor_files
from lockstep.runs.checkpoints import Checkpoint, save_checkpoint
from lockstep.runs.folder import PAGE, RunFolder
from lockstep.runs.loggers import Logger
from lockstep.runs.metrics import Metrics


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
        self._metrics = Metrics(folder.path / "metrics.jsonl", resumed_at)
        self._unsent: dict[int, dict[str, float]] = {}
        self._first_unsent = resumed_at and resumed_at + 1
        (folder.path / "exhibits.safetensors").unlink(missing_ok=True)

    def record(self, step: int, values: dict[str, float]) -> None:
        self._metrics.add(step, values)
        if self._logger and step >= self._first_unsent:
            self._unsent.setdefault(step, {}).update(values)

    def flush(self) -> None:
        self._metrics.flush()
        self._send()

    def save_weights(self, stem: str, weights: dict[str, Tensor], step: int) -> None:
        tensors = on_host(weights)
        header = tensor_files.checked_header(tensors) | {"step": str(step)}
        tensor_files.write(self._folder.weights(stem), tensors, header)

    def save_samples(self, exhibits: dict[str, Tensor]) -> None:
        tensor_files.write(self._folder.path / "exhibits.safetensors", on_host(exhibits))

    def summarize(self, summary: dict[str, Any]) -> None:
        has_ended = summary["status"] != "running"
        if has_ended:  # a page that was asked for on the way is out of date
            (self._folder.path / PAGE).unlink(missing_ok=True)
        self._folder.summarize(summary)
        if self._logger and has_ended:
            self._send()
            self._logger.close(summary)

    def _send(self) -> None:
        rows = self._unsent
        self._unsent = {}
        if self._logger:
            for step, row in rows.items():
                self._logger.log(step, row)
