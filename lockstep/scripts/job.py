"""Runs a script under one of a job's observers, and gathers what they have reported. Nothing here imports torch."""

import json
import pickle
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.scripts.attach import ScriptFailed, last_lines, run_attached
from lockstep.scripts.inside.reports import ARGUMENTS, ENOUGH, ERROR

LOG, RANK_LOGS = "output.log", "output-rank"
_CODE = (".py", ".sh")


@dataclass
class ScriptRun:
    """One run of a command. What was observed is filled in however the run ends."""

    words: Sequence[str]
    folder: Path
    steps: int = 0  # of all optimizers, in the process that took the most
    samples: int = 0  # that all processes have trained on, or 0 if that is not known
    tokens: int = 0
    parameters: int = 0  # that are trained
    ranks: int = 1
    read: dict[Path, bool] = field(default_factory=dict)  # its code and inputs, and whether each is still as it was
    events: list[dict[str, Any]] = field(default_factory=list)

    @property
    def logs(self) -> list[Path]:
        """The command's own, and then those of its further ranks."""
        of_ranks = self.folder.glob(f"{RANK_LOGS}*.log")
        return [self.folder / LOG, *sorted(of_ranks, key=lambda log: (len(log.name), log.name))]

    def run(
        self,
        observer: str,
        settings: Mapping[str, Any],
        arguments: Mapping[str, Any] | None,
        seed: int,
        shifts_seeds: bool,
        until: Callable[[], bool],
    ) -> None:
        """`arguments` are for `quantize`. The run is ended as soon as `until()` holds."""
        for log in self.logs:
            log.unlink(missing_ok=True)
        self.logs[0].touch()
        started = self.logs[0].stat().st_mtime_ns  # by the clock of the file system
        named = _named_paths(self.words)
        with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
            reports = Path(scratch)
            (reports / ARGUMENTS).write_bytes(pickle.dumps(arguments))
            roots = [Path.cwd(), *(path.parent if path.suffix in _CODE else path for path in named)]
            settings = {
                "reports": scratch,
                "folder": str(self.folder.absolute()),
                "log": str(self.logs[0].absolute()),
                "rank_logs": str(self.folder.absolute() / RANK_LOGS),
                "roots": list(map(str, roots)),
                **settings,
            }

            def is_over() -> bool:
                return until() or (reports / ERROR).exists() or (reports / ENOUGH).exists()

            try:
                run_attached(self.words, observer, settings, self.logs[0], seed, is_over, shifts_seeds=shifts_seeds)
            except ScriptFailed as error:
                raise ScriptFailed("\n".join([str(error), *self._of_a_failed_rank()])) from None
            finally:
                self._gather(reports, named, started)
                if (reports / ERROR).exists():
                    raise UserError((reports / ERROR).read_text()) from None
                if not self.logs[0].exists():
                    raise UserError(f"The script has deleted {self.logs[0]}. Give it {{output_dir}}/out to write to.")

    def steps_before(self, text: str) -> int | None:
        """How many steps a quantised script had taken when it last printed this."""
        if (offset := self.logs[0].read_bytes().rfind(text.encode())) < 0:
            return None
        return min((event["after"] for event in self.events if event.get("printed", 0) > offset), default=self.steps)

    def _of_a_failed_rank(self) -> list[str]:
        failed = (log for log in self.logs[1:] if b"Traceback" in log.read_bytes()[-20_000:])
        return [f"A further rank has failed. {last_lines(log)}" for log in failed][:1]

    def _gather(self, reports: Path, named: Mapping[Path, int], started: int) -> None:
        lines = (line for file in sorted(reports.glob("*.jsonl")) for line in file.read_text().splitlines(True))
        self.events = [json.loads(line) for line in lines if line.endswith("\n")]
        counts = (map(int, file.read_bytes().split() or "000") for file in reports.glob("*.steps"))
        steps, samples, tokens = zip((0, 0, 0), *counts, strict=True)
        self.steps, self.samples, self.tokens = max(steps), sum(samples), sum(tokens)
        self.parameters = max(event.get("parameters", 0) for event in [{}, *self.events])
        self.ranks = max(event.get("ranks", 1) for event in [{}, *self.events])
        # A file that the command only names may be its output, and one that is newer than the run is its own work.
        then = {path: at for path, at in named.items() if path.suffix in _CODE or _modified(path) == at}
        then = {path: at for path, at in then.items() if path.is_file() and not path.name.startswith("python")}
        for event in self.events:
            if "read" in event and (event["modified"] < started or event["read"].endswith(_CODE)):
                then.setdefault(Path(event["read"]), event["modified"])
        self.read = {path: _modified(path) == at for path, at in then.items()}


def _named_paths(words: Sequence[str]) -> dict[Path, int]:
    """The files and folders that the words name, alone or after a `=`, and when each was modified."""
    names = (name for word in words for name in {word, *re.split(r"[=\s]", word)} if name.strip("/"))
    return {path: at for name in names if (at := _modified(path := Path(name).absolute()))}


def _modified(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        return path.stat().st_mtime_ns
    return None
