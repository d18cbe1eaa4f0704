"""What a run logs: all that Lockstep says, in train.log, and a copy of its metrics, for TensorBoard or wandb."""

import logging
import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from lockstep.core.environment import redacted
from lockstep.core.errors import UserError
from lockstep.core.files import append, write_atomically

log = logging.getLogger(__name__)

_KEPT_HERE = ("members", "sample", "error")  # of a summary; the last two can quote the data


class RunLog(logging.Handler):
    """Keeps what is said until it is told the folders to write to, so that a refused run leaves no trace."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._folders: Sequence[Path] = ()
        self._held = ""

    def write_to(self, folders: Sequence[Path]) -> None:
        self._folders = folders

    def emit(self, record: logging.LogRecord) -> None:
        self._held += redacted(self.format(record)) + "\n"
        if self._folders:
            with suppress(UserError):  # a full disk is reported by the next checkpoint
                for folder in self._folders:
                    append(folder / "train.log", self._held)
            self._held = ""


@contextmanager
def run_log() -> Iterator[RunLog]:
    handler = RunLog()
    logging.getLogger("lockstep").addHandler(handler)
    try:
        yield handler
    finally:
        logging.getLogger("lockstep").removeHandler(handler)


class Logger(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None:
        """A step's whole row. Steps only rise."""

    def close(self, summary: Mapping[str, Any]) -> None:
        """The run has ended, as its summary says."""


class Guarded:
    """A logger whose first failure is a warning, after which it gets no more metrics."""

    def __init__(self, name: str, start: Callable[[], Logger]) -> None:
        self._name = name
        self._failed = False
        self._logger: Logger | None = None
        with self._guard():
            self._logger = start()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if self._logger and not self._failed:
            with self._guard():
                self._logger.log(step, values)

    def close(self, summary: Mapping[str, Any]) -> None:
        logger = self._logger
        self._logger = None
        if logger:
            with suppress(Exception) if self._failed else self._guard():
                logger.close(summary)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed = True
            cause = f"{type(error).__name__}: {error}"
            log.warning(f"logger={self._name} failed and is now off; metrics.jsonl still gets everything. {cause}")
            log.debug("The logger failed", exc_info=True)


class TensorBoard:
    def __init__(self, folder: Path, resumed_at: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What a killed run logged after its last checkpoint is hidden, since those steps will be taken again.
        self._writer = SummaryWriter(folder / "tensorboard", purge_step=resumed_at and resumed_at + 1, flush_secs=10)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        over_layers: dict[str, list[float]] = {}
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
            if name.startswith("lamb/") and math.isfinite(value):
                over_layers.setdefault(name.rpartition("/")[2], []).append(value)
        for statistic, layers in over_layers.items():
            self._writer.add_histogram(f"lamb/{statistic}", np.array(layers), step)

    def close(self, summary: Mapping[str, Any]) -> None:
        self._writer.close()


class WandB:
    """The id is kept in the run's folder, so that a resumed run is the same run there too."""

    def __init__(self, folder: Path, config: dict[str, Any], project: str | None, offline: bool, swept: bool) -> None:
        import wandb

        folder = folder.resolve()
        id_file = folder / "wandb" / "id"
        if not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            write_atomically(id_file, secrets.token_hex(6))
        self._run = wandb.init(
            id=id_file.read_text().strip(),
            resume="allow",
            reinit="create_new",  # the jobs of a fused sweep are all open at once
            name=f"{folder.parent.name}/{folder.name}" if swept else folder.name,
            group=folder.parent.name if swept else None,
            project=project,
            mode="offline" if offline else None,
            dir=folder,
            config=config,
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._first_step = self._run.step  # the server has those before it, and would refuse them

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if step >= self._first_step:
            self._run.log(dict(values), step=step)

    def close(self, summary: Mapping[str, Any]) -> None:
        self._run.summary.update({key: value for key, value in summary.items() if key not in _KEPT_HERE})
        if summary["status"] == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(summary["status"] != "finished"))
