"""A worker's main loop. It answers calls until the other side hangs up."""

from __future__ import annotations

import importlib
import platform
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any

import torch

from lockstep.core.errors import UserError
from lockstep.vendors.installation import starting
from lockstep.vendors.workers import wire
from lockstep.vendors.workers.task import WorkerTask

_TRAINERS = {"PopTorch": ("ipu", "IpuTrainer"), "MS-AMP": ("msamp", "MsAmpTrainer")}  # module and class


class _Dispatcher:
    """Takes the first two calls itself, and passes the others to the vendor's trainer."""

    def greet(self, vendor: str, paths: list[str]) -> dict[str, str]:
        module, name = _TRAINERS[vendor]
        with starting(vendor):
            self._trainer_class = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        sys.path += paths
        return {"python": platform.python_version(), "torch": str(torch.__version__)}

    def start(self, task: dict[str, Any], **settings: Any) -> None:
        self._trainer = self._trainer_class(WorkerTask(**task), **settings)

    def __getattr__(self, method: str) -> Any:
        return getattr(vars(self)["_trainer"], method)


def serve() -> None:
    # A terminal or a scheduler signals every process. The other side then still wants its checkpoint from this one.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    dispatcher = _Dispatcher()
    with socket.socket(fileno=int(sys.argv[2])) as connection, suppress(EOFError, ConnectionError):
        while True:
            call = wire.receive(connection)
            try:
                reply = {"result": getattr(dispatcher, call["method"])(**call["arguments"])}
            except UserError as error:
                reply = {"mistake": str(error)}
            except Exception:
                reply = {"failure": traceback.format_exc()}
            wire.send(connection, reply)
