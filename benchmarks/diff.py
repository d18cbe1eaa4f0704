"""What `lockstep diff` costs beside the scripts that it watches: time on a small one, and memory on distilgpt2."""

import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.faults import command
from benchmarks.timing import Ratio, race, whole_process

_ALL_STEPS = 9  # of the small script, so that it does the same work watched and alone
_DISTILGPT2 = [sys.executable, str(Path(__file__).with_name("peers") / "hf_script.py")]


def compare(rounds: int) -> list[Ratio]:
    return [_time("accumulate", rounds), _time("bf16", rounds), _memory()]


def _time(switch: str, rounds: int) -> Ratio:
    """In bf16, the noise has to be measured."""
    sides = [command(0, ""), command(0, switch)]
    alone = [whole_process(side[1:]) for side in sides]
    diff = ["-m", "experiments.diff", *map(shlex.join, sides), f"steps={_ALL_STEPS}", "output_dir={}/diff"]
    contenders = {"diff": whole_process(diff), "its two sides": lambda: sum(side() for side in alone)}
    results = race(f"A diff of a small script with {switch}, seconds for the whole process", contenders, rounds)
    return Ratio.of(f"Time of a diff, {switch}", results, "diff", "its two sides")


def _memory() -> Ratio:
    """One round is enough, since memory does not depend on the machine's mood."""
    with tempfile.TemporaryDirectory() as folder:
        side = shlex.join(_DISTILGPT2)
        diff = [sys.executable, "-m", "experiments.diff", side, side, f"output_dir={folder}/diff"]
        contenders = {"diff": lambda: _peak_bytes(diff), "the script": lambda: _peak_bytes(_DISTILGPT2)}
        results = race("A diff of distilgpt2, peak resident GB of all processes together", contenders, 1, unit=1e-9)
    return Ratio.of("Memory of a diff", results, "diff", "the script")


def _peak_bytes(words: list[str]) -> float:
    """Sampled, since the system keeps only each process's own peak. Shared pages count once for each process."""
    peak = 0
    with psutil.Popen(words, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{words} ended with status {process.returncode}")
    return peak
