"""What a model or a stack needs in memory, the blocks in which a stack steps, and when freed memory is given back."""

import ctypes
import gc
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.core.errors import UserError, is_out_of_memory
from lockstep.core.world import World

_CACHE_BYTES = 14 * 2**20  # about a last-level cache
_CPU_BLOCK_BYTES = 2**28
_GPU_BLOCK_SHARE = 1 / 8
_CACHE_LINE = 16  # in fp32 values
_OWN_MEMORY = ("cuda", "npu")
_OBJECT_BYTES = 2**11  # of Python's objects, for a parameter and its share of a module
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's names for two settings of `mallopt`
_LARGE = 2**22  # parameters, from which a model takes longer to build than garbage takes to collect
_is_tuned = False  # by a command. The library leaves the allocator of a user's process alone.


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


def weight_bytes(weight: torch.Tensor) -> int:
    return _OBJECT_BYTES + (0 if nn.parameter.is_lazy(weight) else weight.numel() * weight.element_size())


def too_large(needed: str, free: int, device: torch.device) -> UserError:
    return UserError(
        f"There is not enough memory: the model needs {needed}, and {device} has {free / 2**30:,.1f} GiB free. "
        "Make it smaller or, if its weights alone fit, divide it among ranks with engine=fsdp."
    )


@contextmanager
def within_memory() -> Iterator[None]:
    """Around a constructor, which is stopped before it initialises a weight for which the host has no room."""
    host = torch.device("cpu")
    free = free_bytes(host)
    sizes: dict[tuple[int, str], int] = {}  # a weight may be assigned again
    counted = WeakIdKeyDictionary()  # and under another name
    total = 0

    def count(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        nonlocal total
        size = weight_bytes(weight) if weight.is_cpu and weight not in counted else 0
        counted[weight] = True
        total += size - sizes.get((id(module), name), 0)
        sizes[id(module), name] = size
        if total > free:
            raise too_large(f"over {total / 2**30:,.1f} GiB for its weights", free, host)

    try:
        with nn.modules.module.register_module_parameter_registration_hook(count):
            yield
    except (MemoryError, RuntimeError) as error:
        if "overflowed" in str(error) or (is_out_of_memory(error) and not isinstance(error, torch.OutOfMemoryError)):
            raise too_large("more for its weights than can be allocated", free, host) from error
        raise


def check_room_to_train(model: nn.Module, copies: int) -> None:
    """Refuse a model that leaves no room for so many `copies` of the weights that train: gradients and moments."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    needed = copies * sum(map(weight_bytes, weights))
    if weights and weights[0].is_cpu and needed > (free := free_bytes(weights[0].device)):  # a GPU raises an error
        raise too_large(f"another {needed / 2**30:,.1f} GiB to train", free, weights[0].device)


def free_bytes(device: torch.device) -> int:
    if device.type in _OWN_MEMORY:
        module = torch.get_device_module(device)
        gc.collect()  # an earlier stack lives on in reference cycles,
        module.empty_cache()  # and then in torch's cache, which the driver counts as used
        return module.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or one without a limit
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def keep_freed_memory() -> None:
    """Stop glibc handing large blocks back to the kernel, which makes every step page its activations in again."""
    global _is_tuned
    _is_tuned = True
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def release_memory(parameters: int) -> None:
    """Free the spare models of the trials, whose hooks and `forward`s form reference cycles.

    On several ranks, that also ends `keep_freed_memory`. The buffers of the ranks' messages would otherwise
    fragment the heap, until it is several times the size of the tensors. What this costs in time is not measured.
    """
    if parameters < _LARGE:
        return
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        if _is_tuned and World.current().size > 1:
            libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
            libc.mallopt(_M_TRIM_THRESHOLD, 2**25)
