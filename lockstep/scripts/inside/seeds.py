"""A seed for a script that sets none. Each library is seeded as it is imported, so a seed of the script's own wins.

Ranks get different seeds, as they would from the system, and the first gets that of a single process.
"""

import itertools
import os
import sys
from collections.abc import Callable
from typing import Any


def rank() -> int:
    """This process's rank, as far as that is known before the script has made a process group."""
    for name in ("RANK", "LOCAL_RANK"):
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    if process := sys.modules.get("multiprocessing.process"):
        kind, _, number = process.current_process().name.partition("-")
        if kind == "SpawnProcess" and number.isdigit():
            return int(number) - 1
    return 0


def _of_rank(seed: int) -> int:
    return (seed + 0x9E3779B9 * rank()) % 2**32


def _python(random: Any, seed: int) -> None:
    random.seed(_of_rank(seed))


def _numpy(random: Any, seed: int) -> None:
    random.seed(_of_rank(seed))
    # `default_rng()` and `SeedSequence()` ask the system through this name. Forked workers must still differ.
    calls = itertools.count()

    def entropy(bits: int) -> int:
        data = sys.modules.get("torch.utils.data")
        worker = data.get_worker_info() if data else None
        return (_of_rank(seed) << 96 | (worker.seed if worker else 0) << 32 | next(calls)) % 2**bits

    random.bit_generator.randbits = entropy


def _torch(torch: Any, seed: int) -> None:
    torch.manual_seed(_of_rank(seed))


SEEDERS: dict[str, Callable[[Any, int], None]] = {"random": _python, "numpy.random": _numpy, "torch": _torch}
