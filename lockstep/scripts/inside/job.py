"""The observer of a script that is a job. It counts the steps and the data, and notes the files that are read."""

import contextlib
import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .reports import report
from .watch import parameters_of, uncompiled, unwrapped, watch_calls, watch_steps

_MOST_FILES = 1000  # beside code; a data set may have millions
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def start(settings: dict[str, Any]) -> None:
    _Reads(settings)
    steps = _Steps(settings)
    watch_steps(steps.before, steps.after)
    watch_calls(steps.data.before_call)


class _Data:
    """What the script feeds its model in training passes: the rows of the first input, and tokens if those are ids.

    Parts of a model may be called one after another. Unless they are called equally often, nothing is counted.
    """

    def __init__(self) -> None:
        self._calls: dict[int, int] = {}  # by module, the first of which counts
        self._samples = self._tokens = 0

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], depth: int) -> None:
        if depth or not (torch.is_grad_enabled() and module.training) or torch._C._current_graph_task_id() != -1:
            return
        if not any(weight.requires_grad for weight in module.parameters()):
            return
        own = id(unwrapped(module))
        self._calls[own] = self._calls.get(own, 0) + 1
        inputs = (leaf for leaf in tree_leaves([kwargs.get("input_ids"), args, kwargs]) if isinstance(leaf, Tensor))
        if own == next(iter(self._calls)) and (first := next(inputs, None)) is not None and first.ndim:
            self._samples += first.size(0)
            self._tokens += first.numel() if first.ndim == 2 and first.dtype in (torch.int32, torch.int64) else 0

    def counts(self) -> tuple[int, int]:
        return (self._samples, self._tokens) if len(set(self._calls.values())) == 1 else (0, 0)


class _Steps:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._count = 0
        self._file = -1
        self.data = _Data()
        self._optimizers: set[int] = set()
        self._trained = WeakIdKeyDictionary()
        self._initial = WeakIdKeyDictionary()  # of the weights, in a run that must not train

    def before(self, optimizer: Optimizer) -> None:
        if self._file < 0:
            self._begin()
        if id(optimizer) not in self._optimizers:
            self._optimizers.add(id(optimizer))
            self._report_size(parameters_of(optimizer))
        for weight in parameters_of(optimizer) if self._settings.get("untrained") else ():
            if weight not in self._initial:
                self._initial[weight] = weight.detach().clone()

    def after(self, optimizer: Optimizer) -> None:
        self._count += 1
        os.pwrite(self._file, b"%20d %20d %20d" % (self._count, *self.data.counts()), 0)
        for weight in parameters_of(optimizer) if self._initial else ():
            weight.data.copy_(self._initial[weight])

    def _report_size(self, weights: list[Tensor]) -> None:
        new = [weight for weight in weights if weight.requires_grad and weight not in self._trained]
        self._trained.update(dict.fromkeys(new, True))
        if any(weight.ndim > 1 for weight in self._trained):  # and not only the flat shards of ZeRO or FSDP1
            report(self._settings, parameters=sum(weight.numel() for weight in self._trained))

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
