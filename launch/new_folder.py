"""The name of a run's folder where the user has given none."""

import hashlib
import os
import secrets
import sys
import time
from pathlib import Path

from lockstep.launch.slurm import own_job


def new_folder(parent: str) -> str:
    """Name a new, unique folder. A requeued SLURM job gets the one that the same command had before."""
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
    if not (job := own_job()):
        return f"{parent}/{name}"
    command = hashlib.sha256(ascii(sys.argv).encode()).hexdigest()[:6]
    ending = f"_job{job}-{command}"
    earlier = Path(parent).glob(f"*{ending}") if int(os.environ.get("SLURM_RESTART_COUNT", 0)) else ()
    return str(max(earlier, default=f"{parent}/{name}{ending}"))
