"""train.log: everything that Lockstep said about a run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from lockstep.core.environment import redacted
from lockstep.core.errors import UserError
from lockstep.core.files import append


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
