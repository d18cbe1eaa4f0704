"""The messages to and from a worker, and its main loop, which answers them until the other side hangs up."""

from __future__ import annotations

import importlib
import json
import platform
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.vendors.installation import starting
from lockstep.vendors.workers.task import WorkerTask

_TRAINERS = {"PopTorch": ("ipu", "IpuTrainer"), "MS-AMP": ("msamp", "MsAmpTrainer")}  # module and class
_TENSOR = "__tensor__"


def send(connection: Connection, message: Any) -> None:
    """As JSON, followed by the bytes of its tensors. The pickles of two interpreters would not agree."""
    payloads = []

    def set_aside(tensor: Tensor) -> dict[str, Any]:
        array = tensor.detach().cpu().numpy()
        payloads.append(array.tobytes())
        return {_TENSOR: [array.dtype.str, array.shape]}

    text = json.dumps(message, default=set_aside).encode()
    for part in (text, *payloads):
        connection.send_bytes(part)


def receive(connection: Connection) -> Any:
    """Raises EOFError or OSError once the other side has gone."""

    def fetch(value: dict[str, Any]) -> Any:
        if _TENSOR not in value:
            return value
        dtype, shape = value[_TENSOR]
        return torch.from_numpy(np.frombuffer(connection.recv_bytes(), dtype).reshape(shape).copy())

    return json.loads(connection.recv_bytes(), object_hook=fetch)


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
    with Connection(int(sys.argv[2])) as connection, suppress(EOFError, OSError):
        while True:
            call = receive(connection)
            try:
                reply = {"result": getattr(dispatcher, call["method"])(**call["arguments"])}
            except UserError as error:
                reply = {"mistake": str(error)}
            except Exception:
                reply = {"failure": traceback.format_exc()}
            send(connection, reply)
