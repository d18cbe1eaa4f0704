"""What a stack needs in memory, and the blocks in which it steps."""

import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from lockstep.core.errors import UserError

_CACHE_BYTES = 14 * 2**20  # about a last-level cache
_CPU_BLOCK_BYTES = 2**28
_GPU_BLOCK_SHARE = 1 / 8
_CACHE_LINE = 16  # in fp32 values
_OWN_MEMORY = ("cuda", "npu")


class Footprint(NamedTuple):
    """The memory that one member needs, in bytes."""

    state: int
    activations: int  # of a micro-batch
    data: int

    @property
    def lasting(self) -> int:
        """A checkpoint is gathered and then serialised."""
        return 3 * self.state + self.data

    @property
    def step(self) -> int:
        """The bytes of one step: activations and state, with their gradients and temporaries."""
        return 4 * self.activations + 2 * self.state


def block_size(footprint: Footprint, device: torch.device, members: int, in_cache: bool = False) -> int:
    """How many members step at once. Stepping in blocks keeps time per member flat and bounds the activations.

    A step that costs next to nothing to start does best with blocks that stay `in_cache`.
    """
    budget = _CACHE_BYTES if in_cache else _CPU_BLOCK_BYTES
    if device.type in _OWN_MEMORY:
        budget = int(torch.get_device_module(device).get_device_properties(device).total_memory * _GPU_BLOCK_SHARE)
    most = max(1, budget // footprint.step)
    if not in_cache:
        return math.ceil(members / math.ceil(members / most))  # a short last block would cost as much Python
    if most >= _CACHE_LINE:
        # An odd number of cache lines: with a power of two, the rows of a block would evict each other.
        most -= (most - _CACHE_LINE) % (2 * _CACHE_LINE)
    return min(members, most)


def needed_bytes(footprint: Footprint, device: torch.device, members: int) -> int:
    return members * footprint.lasting + block_size(footprint, device, members) * footprint.step


def check_memory(footprint: Footprint, device: torch.device, members: int, fix: str) -> None:
    """Refuse a stack that cannot fit."""
    needed = needed_bytes(footprint, device, members)
    free = free_bytes(device)
    if needed > free:
        room = max(0, members + (free - needed) // footprint.lasting)
        raise UserError(
            f"{members:,} members need about {needed / 2**30:,.1f} GiB, and {device} has "
            f"{free / 2**30:,.1f} GiB free: room for about {room:,}. {fix}"
        )


def free_bytes(device: torch.device) -> int:
    if device.type in _OWN_MEMORY:
        return torch.get_device_module(device).mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or one without a limit
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free
