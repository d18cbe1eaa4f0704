"""A folder through which whoever starts ranks gives them their order, and learns how each of them ended."""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.core.environment import redacted
from lockstep.core.errors import RankFailed, UserError
from lockstep.core.files import to_json, write_atomically


class Failure(NamedTuple):
    time: float
    rank: int
    mistake: bool  # the user's, which trying again will not mend
    text: str

    def error(self) -> Exception:
        return UserError(self.text) if self.mistake else RankFailed(f"Rank {self.rank} failed.\n{self.text}")


@dataclass(frozen=True)
class RankStatusDir:
    path: Path

    def post(self, order: dict[str, Any]) -> None:
        """Write the ranks' order, and delete what earlier ranks have left."""
        self.path.mkdir(parents=True, exist_ok=True)
        for file in self.path.glob("rank-*"):
            file.unlink()
        write_atomically(self.path / "order.json", to_json(order))

    def order(self) -> dict[str, Any]:
        return json.loads((self.path / "order.json").read_bytes())

    def arrive(self, rank: int) -> None:
        (self.path / f"rank-{rank}.error").unlink(missing_ok=True)  # from before a requeue
        write_atomically(self.path / f"rank-{rank}.pid", str(os.getpid()))

    def leave(self, rank: int) -> None:
        (self.path / f"rank-{rank}.pid").unlink(missing_ok=True)

    def beat(self, rank: int) -> None:
        with suppress(OSError):
            os.utime(self.path / f"rank-{rank}.pid")

    def last_beat(self, rank: int) -> int | None:
        """None unless the rank is present. Opening the file makes a network file system look at it afresh."""
        with suppress(OSError), (self.path / f"rank-{rank}.pid").open() as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def present(self) -> dict[int, int]:
        """The process of each rank that has arrived and not left."""
        found = {}
        for file in self.path.glob("rank-*.pid"):
            try:
                found[int(file.stem.removeprefix("rank-"))] = int(file.read_text())
            except FileNotFoundError:
                continue
        return found

    def fail(self, rank: int, mistake: bool, text: str) -> None:
        failure = Failure(time.time(), rank, mistake, redacted(text))
        write_atomically(self.path / f"rank-{rank}.error", json.dumps(failure))

    def first_failure(self) -> Failure | None:
        """The earliest failure. Any later ones are of ranks that lost their peer."""
        return min((Failure(*json.loads(file.read_bytes())) for file in self.path.glob("rank-*.error")), default=None)
