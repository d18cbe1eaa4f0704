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

_MODULES = {"PopTorch": "ipu", "MS-AMP": "msamp"}


class _Desk:
    """Takes the first two calls itself, and passes the others to the vendor's `Trainer`."""

    def greet(self, stack: str, paths: list[str]) -> dict[str, str]:
        with starting(stack):
            self._module = importlib.import_module(f"{__package__}.{_MODULES[stack]}")
        sys.path += paths
        return {"python": platform.python_version(), "torch": str(torch.__version__)}

    def start(self, task: dict[str, Any], **settings: Any) -> None:
        self._trainer = self._module.Trainer(WorkerTask(**task), **settings)

    def __getattr__(self, method: str) -> Any:
        return getattr(vars(self)["_trainer"], method)


def serve() -> None:
    # A terminal or a scheduler signals every process. The other side then still wants its checkpoint from this one.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    desk = _Desk()
    with socket.socket(fileno=int(sys.argv[2])) as connection, suppress(EOFError, ConnectionError):
        while True:
            call = wire.receive(connection)
            try:
                reply = {"result": getattr(desk, call["method"])(**call["arguments"])}
            except UserError as error:
                reply = {"mistake": str(error)}
            except Exception:
                reply = {"failure": traceback.format_exc()}
            wire.send(connection, reply)
