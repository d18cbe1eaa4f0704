"""A few numbers that stand for a tensor. They depend on no random generator, so every machine and torch gives the same.

Stored records depend on the constants here.
"""

import ctypes
import math
import sys
from typing import Any

import torch
from torch import Tensor

_SKETCH = 251  # a prime, so that a bucket does not collect one column of a matrix
_FEATURES = 31
_BINS = 61
_CHUNK = 2**20  # elements that are worked on at a time


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def flat(tensor: Any) -> Tensor:
    """All of a tensor's elements as real numbers in a row, which may be a view. Ranks gather a sharded one together."""
    whole = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    whole = whole.to_dense() if whole.layout != torch.strided else whole
    whole = whole.cpu() if whole.is_mps else whole  # which has no float64
    return (torch.view_as_real(whole.resolve_conj()) if whole.is_complex() else whole).reshape(-1)


def overwrite(tensor: Any, values: Tensor) -> None:
    """The inverse of `flat`."""
    values = torch.view_as_complex(values.view(-1, 2)) if tensor.is_complex() else values
    values = values.view(tensor.shape)
    if is_sharded(tensor):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        values = distribute(values, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.data.copy_(values)


def positions(size: int, count: int) -> Tensor | slice:
    """`count` places that are spread evenly over a tensor of `size` elements, or all of them."""
    if size <= count:
        return slice(None)
    stride = int(size * 0.6180339887)
    while math.gcd(stride, size) > 1:
        stride += 1
    return torch.arange(count, device="cpu") * stride % size


def sketch(values: Tensor) -> Tensor:
    """A linear map to a few numbers that about keeps distances. Every element counts, so one wrong row shows."""
    return values if len(values) <= _SKETCH else _fold(values[None], _SKETCH)[0]


def norm(values: Tensor) -> float:
    return math.hypot(*(torch.linalg.vector_norm(part.double()).item() for part in values.split(_CHUNK)))


def features(tensor: Tensor) -> Tensor:
    """Sums over a batch's rows, which are the same however the rows are ordered, or divided among calls and ranks.

    They are the sum, the absolute sum and the squared sum of all elements, then the sums of each row's projections,
    then their absolute sums. A row has fewer projections than elements, so that even a single one is not kept.
    """
    rows = flat(tensor).view(len(tensor), -1)
    buckets = max(1, min(_FEATURES, rows.shape[1] // 4))
    sums = torch.zeros(3 + 2 * _FEATURES, dtype=torch.float64, device=rows.device)
    for block in rows.split(max(1, _CHUNK // rows.shape[1])):
        block = block.float().nan_to_num(1e9).clamp_(-1e9, 1e9)  # masks hold infinities
        projections = _fold(block, buckets)
        sums[:3] += torch.stack([block.sum(), block.abs().sum(), block.square().sum()])
        sums[3 : 3 + buckets] += projections.sum(0)
        sums[3 + _FEATURES : 3 + _FEATURES + buckets] += projections.abs().sum(0)
    return sums.cpu()


def histogram(tensor: Tensor) -> Tensor:
    """How many of a batch's integers leave each remainder. More padding changes only one of these counts."""
    return torch.bincount(flat(tensor).cpu().long() % _BINS, minlength=_BINS)


def _fold(rows: Tensor, buckets: int) -> Tensor:
    """Cut each row into runs of `buckets` elements, and add the runs up with pseudo-random weights of variance 1."""
    total = torch.zeros(len(rows), buckets, dtype=torch.float64, device=rows.device)
    runs = max(1, _CHUNK // (buckets * len(rows)))
    for index, part in enumerate(rows.split(runs * buckets, dim=1)):
        part = torch.nn.functional.pad(part.double(), (0, -part.shape[1] % buckets)).reshape(len(rows), -1, buckets)
        hashed = torch.arange(part.shape[1], device=rows.device) + index * runs + 1
        for _ in range(3):
            hashed = (hashed * hashed + 1103515245 * hashed + 12345) % 2147483647
        weights = (hashed % 2 * 2 - 1) * (0.48 + hashed.double() / 2147483647)
        total += (part * weights[:, None]).sum(1)
    return total


def to_bytes(values: Tensor) -> bytes:
    values = values.to("cpu", torch.float32).contiguous()
    return ctypes.string_at(values.data_ptr(), 4 * len(values))


def from_bytes(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.float32)
