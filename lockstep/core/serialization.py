"""State of no fixed form, such as an optimizer's `state_dict`, as one tensor of bytes. Nothing is pickled.

The bytes are a length, and then a safetensors file that holds the tensors and, as JSON, the structure around them.
Zeros may follow, so that the states of several members can be padded to one size.
"""

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

_LENGTH_BYTES = 8
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


class Unserializable(TypeError):
    """The argument is the name of the type that cannot be stored."""


def serialize(value: Any) -> Tensor:
    tensors: dict[str, Tensor] = {}
    structure = json.dumps(_encode(value, tensors))
    content = safetensors.torch.save(on_host(tensors) | {"structure": _as_tensor(structure.encode())})
    return _as_tensor(len(content).to_bytes(_LENGTH_BYTES, "little") + content)


def deserialize(stored: Tensor) -> Any:
    """Undo `serialize`. Bytes that are only padding give None."""
    content = stored.cpu().numpy().tobytes()
    length = int.from_bytes(content[:_LENGTH_BYTES], "little")
    if not length:
        return None
    tensors = safetensors.torch.load(content[_LENGTH_BYTES : _LENGTH_BYTES + length])
    return _decode(json.loads(tensors["structure"].numpy().tobytes()), tensors)


def is_serializable(value: Any) -> bool:
    try:
        _encode(value, {})
    except Unserializable:
        return False
    return True


def on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors takes them: dense, contiguous, and each in memory of its own. Only the others are copied."""
    found = {}
    storages = set()
    for name, tensor in tensors.items():
        dense = tensor.detach().to_dense()
        storage = dense.untyped_storage().data_ptr()
        found[name] = dense.to("cpu", copy=storage in storages, memory_format=torch.contiguous_format).contiguous()
        storages.add(storage)
    return found


def raw_bytes(tensor: Tensor) -> np.ndarray:
    dense = tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return dense.reshape(-1).view(torch.uint8).numpy()


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        key = str(len(tensors))
        tensors[key] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return ["array" if isinstance(value, np.ndarray) else "sparse" if value.is_sparse else "tensor", key]
    if isinstance(value, Mapping):
        return ["dict", [_encode(item, tensors) for item in value.items()]]
    if isinstance(value, deque):
        return ["deque", _encode((list(value), value.maxlen), tensors)]
    for kind, container in _CONTAINERS.items():
        if isinstance(value, container):
            return [kind, [_encode(item, tensors) for item in value]]
    raise Unserializable(type(value).__name__)


def _decode(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case ["tensor", key]:
            return tensors[key]
        case ["sparse", key]:
            return tensors[key].to_sparse()
        case ["array", key]:
            return tensors[key].numpy()
        case ["deque", arguments]:
            return deque(*_decode(arguments, tensors))
        case ["dict", items]:
            return dict(_decode(item, tensors) for item in items)
        case [kind, items]:
            return _CONTAINERS[kind](_decode(item, tensors) for item in items)
    return node
