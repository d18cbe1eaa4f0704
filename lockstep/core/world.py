"""The ranks that train together, and the collectives between them. With one rank, each is free."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """A process group. Every rank must make the same calls in the same order, and each gets the same bits back."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "World":
        """The default process group, if there is one."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce with a sum. The argument is left as it is."""
        if self.size > 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(tensor)
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        """All-reduce with a maximum. NaN counts as infinite, since back ends differ on whether it wins."""
        if self.size > 1:
            tensor = tensor.nan_to_num(torch.inf, torch.inf).contiguous()
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def sum_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """All-reduce several tensors with a sum, in one message."""
        if self.size == 1 or not tensors:
            return list(tensors)
        flat = flatten(tensors)
        dist.all_reduce(flat)
        return [total.to(tensor.dtype) for total, tensor in zip(unflatten(flat, tensors), tensors, strict=True)]

    def concatenate(self, tensor: Tensor) -> Tensor:
        """All-gather tensors of one shape along their first axis. They travel as bytes, since FP8 has to."""
        if self.size == 1 or not tensor.numel():
            return torch.cat([tensor] * self.size)
        own = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own)
        return torch.cat(parts).view(tensor.dtype).view(-1, *tensor.shape[1:])

    def all_to_all(self, rows: Tensor) -> Tensor:
        """Send row r to rank r, and get a row from each."""
        received = torch.empty_like(rows, dtype=torch.uint8)
        dist.all_to_all_single(received, rows.view(torch.uint8))
        return received.view(rows.dtype)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Broadcast the tensor of rank 0."""
        if self.size > 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            dist.broadcast(tensor, 0)
        return tensor

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank. It travels between the hosts, and so waits for no device."""
        return flag if self.size == 1 else bool(self.sum(torch.tensor(int(flag))))

    def any_each(self, *flags: bool) -> Sequence[bool]:
        """`any` for several flags, in one message."""
        return flags if self.size == 1 else self.sum(torch.tensor(flags).long()).bool().tolist()

    def gather(self, value: Value) -> list[Value]:
        """All-gather any Python object, into a list by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


ALONE = World()


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]
