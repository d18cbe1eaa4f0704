"""Many spirals MLPs: against a plain loop and JAX, and as the ensemble grows."""

import subprocess
import sys
import tempfile
import time

import psutil

from benchmarks.peers import spirals, spirals_jax
from benchmarks.timing import Contender, ours, per_step, race

_COMPILED = "ensemble.sampling=shared train.compile=true"


def compare(rounds: int) -> None:
    contenders = {
        "plain loop": per_step(spirals.stepper(seed=0, lr=0.2), 2000),
        # JAX gets the best of several block sizes, as we step in blocks too.
        "JAX": spirals_jax.fastest(members=1024, blocks=(64, 256, 1024), steps=100),
        "1,024 members": ours(f"{_COMPILED} ensemble.size=1024", 400),
        "10,240 members": ours(f"{_COMPILED} ensemble.size=10240", 100),
        "16 members, eager": ours("", 1000),
        "one model": ours("ensemble.size=1", 2000),
    }
    ratios = [
        ("plain loop", "1,024 members"),
        ("JAX", "1,024 members"),
        ("10,240 members", "1,024 members"),
        ("plain loop", "16 members, eager"),
        ("plain loop", "one model"),
    ]
    race("Spirals MLP, microseconds per member and step", contenders, ratios, rounds, unit=1e6)
    sizes = {f"{size:,} members": _peak_memory(size) for size in (1024, 10240)}
    race("Spirals MLP, peak MiB of the whole process", sizes, [("10,240 members", "1,024 members")], rounds=1)


def _peak_memory(members: int) -> Contender:
    def measure() -> float:
        peak = 0
        with tempfile.TemporaryDirectory() as folder:
            overrides = f"accelerator=cpu {_COMPILED} ensemble.size={members} train.max_steps=20 output_dir={folder}"
            command = [sys.executable, "-m", "experiments.train", *overrides.split()]
            process = psutil.Popen(command, stdout=subprocess.DEVNULL)
            while process.poll() is None:
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.005)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return peak / 2**20

    return measure
