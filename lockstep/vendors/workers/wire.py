"""Messages between two interpreters: JSON, followed by the bytes of its tensors. Their pickles would not agree."""

from __future__ import annotations

import json
import socket
import struct
from typing import Any

import numpy as np
import torch

_LENGTH = struct.Struct("!Q")
_TENSOR = "__tensor__"


def send(connection: socket.socket, message: Any) -> None:
    payloads = []

    def set_aside(tensor: torch.Tensor) -> dict[str, Any]:
        array = tensor.detach().cpu().numpy()
        payloads.append(array.tobytes())
        return {_TENSOR: [array.dtype.str, array.shape, array.nbytes]}

    text = json.dumps(message, default=set_aside).encode()
    for part in (_LENGTH.pack(len(text)), text, *filter(None, payloads)):
        connection.sendall(part)


def receive(connection: socket.socket) -> Any:
    """Raises EOFError once the other side has gone."""

    def fetch(value: dict[str, Any]) -> Any:
        if _TENSOR not in value:
            return value
        dtype, shape, size = value[_TENSOR]
        return torch.from_numpy(np.frombuffer(_read(connection, size), dtype).reshape(shape))

    (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
    return json.loads(_read(connection, length), object_hook=fetch)


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    missing = memoryview(data)
    while missing:
        count = connection.recv_into(missing)
        if not count:
            raise EOFError
        missing = missing[count:]
    return data
