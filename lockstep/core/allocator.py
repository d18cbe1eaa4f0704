"""When the host's freed memory goes back to the system: late for speed, and early for a large model."""

import ctypes
import gc
import platform

from lockstep.core.world import World

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's names for two settings of `mallopt`
_LARGE = 2**22  # parameters, from which a model takes longer to build than garbage takes to collect
_is_tuned = False  # by a command. The library leaves the allocator of a user's process alone.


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
    fragment the heap, until it is several times the size of the tensors.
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
