"""The observer of a script that is a job. It counts the steps, and notes the files that the script reads."""

import contextlib
import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .reports import report
from .watch import parameters_of, uncompiled, watch_steps

_MOST_FILES = 1000  # beside code; a data set may have millions
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def start(settings: dict[str, Any]) -> None:
    _Reads(settings)
    steps = _Steps(settings)
    watch_steps(steps.before, steps.after)


class _Steps:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._count = 0
        self._file = -1
        self._initial = WeakIdKeyDictionary()  # of the weights, in a run that must not train

    def before(self, optimizer: Optimizer) -> None:
        if self._file < 0:
            self._begin()
        for weight in parameters_of(optimizer) if self._settings.get("untrained") else ():
            if weight not in self._initial:
                self._initial[weight] = weight.detach().clone()

    def after(self, optimizer: Optimizer) -> None:
        self._count += 1
        os.pwrite(self._file, b"%20d" % self._count, 0)
        for weight in parameters_of(optimizer) if self._initial else ():
            weight.data.copy_(self._initial[weight])

    def _begin(self) -> None:
        """From here on each further rank has a log of its own, so that the ranks do not race for the last line."""
        self._file = os.open(Path(self._settings["reports"], f"{os.getpid()}.steps"), os.O_WRONLY | os.O_CREAT, 0o600)
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        report(self._settings, ranks=torch.distributed.get_world_size() if has_ranks else 1)
        if has_ranks and (rank := torch.distributed.get_rank()):
            with Path(self._settings["rank_logs"] + f"{rank}.log").open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)


class _Reads:
    """Code counts unless it is installed or generated. Any other file counts if it lies in one of the `roots`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._roots = [Path(root) for root in settings["roots"]]
        self._elsewhere = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2], Path(settings["folder"])]
        self._seen: set[str] = set()
        self._others = 0
        for module in list(sys.modules.values()):
            with contextlib.suppress(AttributeError, KeyError):  # without `getattr`, on which a lazy module may load
                self._note(object.__getattribute__(module, "__dict__")["__file__"], is_code=True)

        @uncompiled
        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event == "exec":
                self._note(getattr(args[0], "co_filename", None), is_code=True)
            elif event == "open" and not args[2] & _WRITING and self._others < _MOST_FILES:
                self._note(args[0], is_code=False)

        sys.addaudithook(audit)

    def _note(self, name: Any, is_code: bool) -> None:
        if not isinstance(name, str | os.PathLike) or "-packages" + os.sep in os.fsdecode(name):
            return
        with contextlib.suppress(OSError, ValueError):
            path = Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100  # which, unlike Path's, keeps links
            is_loading = not is_code and torch.utils.data.get_worker_info() is not None
            if not is_loading and str(path) not in self._seen and self._counts(path, is_code) and path.is_file():
                self._seen.add(str(path))
                self._others += not is_code
                report(self._settings, read=str(path), modified=path.stat().st_mtime_ns)

    def _counts(self, path: Path, is_code: bool) -> bool:
        if path.suffix == ".pyc" or any(map(path.is_relative_to, self._elsewhere)):
            return False
        within = [path.relative_to(root) for root in self._roots if path.is_relative_to(root)]
        if is_code and not path.is_relative_to(tempfile.gettempdir()):
            within.append(path)
        return any(not any(part.startswith(".") for part in own.parts) for own in within)
