"""Tensors that are sharded over the ranks, in a form that FSDP2, ZeRO and a checkpoint share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lockstep.core.world import World


@dataclass(frozen=True)
class Pieces:
    """Contiguous slices of a flattened tensor, by their offsets. A rank has one, and a checkpoint all."""

    shape: torch.Size
    slices: dict[int, Tensor]

    @property
    def own(self) -> tuple[int, Tensor]:
        """The start and the values of the only slice."""
        (only,) = self.slices.items()
        return only

    def gather(self, world: World) -> Tensor:
        """Assemble the whole tensor on every rank. No two slices overlap, so summing their bytes is exact."""
        start, values = self.own
        flat = values.new_zeros(self.shape.numel())
        flat[start : start + len(values)] = values
        return world.sum(flat.view(torch.uint8)).view(values.dtype).view(self.shape)


Divided = Tensor | Pieces


def slice_of(tensor: Divided, start: int, count: int) -> Tensor:
    """Read `count` values of the flattened tensor, from `start` on. The rest of a mapped file stays on the disk."""
    if isinstance(tensor, Tensor):
        return tensor.reshape(-1)[start : start + count]
    ordered = sorted(tensor.slices.items())
    parts = [run[max(start - first, 0) : max(start + count - first, 0)] for first, run in ordered]
    enough = [part for part in parts if len(part) == count]  # which saves a copy
    found = enough[0] if enough else torch.cat(parts)
    assert len(found) == count, "some of these values are on another rank"
    return found


def joined(tensor: Divided) -> Tensor:
    """Return the whole tensor, all of whose runs this process must have."""
    return tensor if isinstance(tensor, Tensor) else slice_of(tensor, 0, tensor.shape.numel()).view(tensor.shape)


def on_the_whole(
    function: Callable[[Tensor], Tensor], shape: torch.Size, start: int, world: World
) -> Callable[[Tensor], Tensor]:
    """Wrap a function of a whole tensor, so that it takes this rank's run and returns that run of the result."""
    return lambda own: slice_of(function(Pieces(shape, {start: own}).gather(world)), start, len(own))


def local_values(tensor: Divided) -> Tensor:
    return tensor if isinstance(tensor, Tensor) else tensor.own[1]


def cut_like(tensor: Divided, like: Divided | None) -> Divided:
    """Keep of `tensor` the same run that `like` holds, or all of it if `like` is not sharded."""
    if not isinstance(like, Pieces):
        return joined(tensor)
    start, values = like.own
    return replace(like, slices={start: slice_of(tensor, start, len(values))})


def host_copy(tensor: Divided) -> Divided:
    if isinstance(tensor, Tensor):
        return tensor.to("cpu", copy=True)
    return replace(tensor, slices={start: part.to("cpu", copy=True) for start, part in tensor.slices.items()})


def gather_on_host(tensors: Mapping[str, Divided], everywhere: bool = False) -> dict[str, Tensor]:
    """Make each divided tensor whole, one at a time. Only rank 0 keeps them, unless they are wanted `everywhere`."""
    world = World.current()
    whole = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            whole[name] = tensor
        elif everywhere or world.rank == 0:
            whole[name] = tensor.gather(world).cpu()
        else:
            tensor.gather(world)
    return whole


def is_dtensor(tensor: Any) -> bool:
    """Recognise a DTensor without importing `torch.distributed.tensor`, which is slow to load."""
    return hasattr(tensor, "full_tensor")


def full_tensor(tensor: Any) -> Tensor:
    """A DTensor's whole value on every rank, or any other tensor as it is."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def placed_like(whole: Tensor, like: Any) -> Tensor:
    """Shard `whole`, which every rank has, as `like` is sharded, if that is a DTensor."""
    if not is_dtensor(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
