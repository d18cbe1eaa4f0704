"""All writing of a run's results. Every rank keeps the same books, and only the first has a folder to put them in."""

from typing import Any

from torch import Tensor

from lockstep.runs.checkpoints import Checkpoint, save_checkpoint, save_weights
from lockstep.runs.folder import RunFolder
from lockstep.runs.metrics import Metrics


class Archive:
    """Takes everything and keeps nothing, as on the other ranks."""

    def record(self, step: int, values: dict[str, float]) -> None:
        """Add to a step's row of metrics."""

    def flush(self) -> None:
        """Write the rows so far."""

    def save(self, checkpoint: Checkpoint) -> None: ...

    def save_weights(self, stem: str, weights: dict[str, Tensor]) -> None: ...

    def summarize(self, summary: dict[str, Any]) -> None: ...


class FolderArchive(Archive):
    def __init__(self, folder: RunFolder, resumed_at: int) -> None:
        self._folder = folder
        self._metrics = Metrics(folder.path / "metrics.jsonl", resumed_at)

    def record(self, step: int, values: dict[str, float]) -> None:
        self._metrics.add(step, values)

    def flush(self) -> None:
        self._metrics.flush()

    def save(self, checkpoint: Checkpoint) -> None:
        self.flush()
        save_checkpoint(self._folder.path, checkpoint)

    def save_weights(self, stem: str, weights: dict[str, Tensor]) -> None:
        save_weights(self._folder.path / f"{stem}.safetensors", weights)

    def summarize(self, summary: dict[str, Any]) -> None:
        self._folder.summarize(summary)
