"""Timing contenders in turn, so that a change in the machine's mood falls on all alike."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from lockstep.core.matmul import fast_fp32_matmuls
from lockstep.experiments.config.composition import compose, resolved
from lockstep.experiments.config.validation import validate
from lockstep.experiments.running.jobs import run_together
from lockstep.report.console import console
from lockstep.report.tables import print_table
from lockstep.runs.folder import RunFolder

Contender = Callable[[], float]  # one measurement, of which less is better
Results = dict[str, list[float]]  # each contender's, round by round
# Timed runs are short, so by default they would log and evaluate far more often than a real one.
_QUIET = "train.log_every=100 train.eval_every=null"
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)


class Ratio(NamedTuple):
    """How many times better Lockstep does than something else. Both sides are given round by round."""

    work: str
    against: str
    ours: list[float]
    theirs: list[float]

    @classmethod
    def of(cls, work: str, results: Results, ours: str, *peers: str) -> "Ratio":
        """Of several peers, the one with the best median counts."""
        peer = min(peers, key=lambda name: median(results[name]))
        return cls(work, peer, results[ours], results[peer])

    def cells(self) -> list[str]:
        """The two medians, their ratio, and the range of the ratio over the rounds."""
        ours, theirs = median(self.ours), median(self.theirs)
        _, rounds = spread([peer / own for own, peer in zip(self.ours, self.theirs, strict=True)])
        return [self.work, self.against, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}", rounds]


def summary_of(overrides: str) -> dict[str, Any]:
    """Of a real run in this process."""
    with tempfile.TemporaryDirectory() as folder, console.capture():
        config = validate(resolved(compose([*overrides.split(), f"output_dir={folder}"])))
        run_together([config])
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return RunFolder(Path(folder)).summary() | {"config": config, "rows": list(rows)}


def ours(overrides: str, steps: int, accelerator: str = "cpu") -> Contender:
    """Seconds per member and step in a real run, logging included, as its summary reports them."""

    def measure() -> float:
        found = summary_of(f"{_QUIET} {overrides} accelerator={accelerator} train.max_steps={steps}")
        return found["config"].train.batch_size / found["samples_per_second"] / found["config"].ensemble.size

    return measure


def per_step(step: Callable[[], object], steps: int) -> Contender:
    """Seconds per call, after a first that may compile."""

    def measure() -> float:
        step()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        return (time.perf_counter() - start) / steps

    return measure


def on_one_thread(contender: Contender) -> Contender:
    """A second thread only slows one model this small, the peer's and ours."""

    def measure() -> float:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return contender()
        finally:
            torch.set_num_threads(threads)

    return measure


def through_onednn(contender: Contender) -> Contender:
    """A peer whose large fp32 matmuls go to oneDNN, as those of our own trainings do where that is faster."""

    def measure() -> float:
        with fast_fp32_matmuls():
            return contender()

    return measure


def python(arguments: list[str], folder: str, **environment: str) -> None:
    """Run Python with these arguments. In them and in the environment, {} stands for `folder`."""
    command = [sys.executable, *(word.format(folder) for word in arguments)]
    env = os.environ | {name: value.format(folder) for name, value in environment.items()}
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command} ended with status {result.returncode}:\n{result.stderr}")


def whole_process(arguments: list[str], **environment: str) -> Contender:
    """Seconds from its start to its end. It gets a new folder for {}."""

    def measure() -> float:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            python(arguments, folder, **environment)
            return time.perf_counter() - start

    return measure


def race(title: str, contenders: Mapping[str, Contender], rounds: int, unit: float = 1) -> Results:
    """Print each contender's median and range, times `unit`."""
    console.print(f"\n{title}")
    results: Results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure() * unit)
    print_table(["", "median", "range"], [[name, *spread(values)] for name, values in results.items()])
    return results


def spread(values: list[float]) -> tuple[str, str]:
    return f"{median(values):.2f}", f"{min(values):.2f} to {max(values):.2f}"
