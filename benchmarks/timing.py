"""Timing contenders in turn, so that a change in the machine's mood falls on all alike."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median

from experiments.composition import compose, resolved
from experiments.jobs import run_together
from experiments.validation import validate
from lockstep.report.console import console
from lockstep.report.tables import print_table
from lockstep.runs.folder import RunFolder

Contender = Callable[[], float]  # one measurement, of which less is better


def ours(overrides: str, steps: int, accelerator: str = "cpu") -> Contender:
    """Seconds per member and step in a real run, logging included, as its summary reports them."""

    def measure() -> float:
        with tempfile.TemporaryDirectory() as folder, console.capture():
            fixed = [f"accelerator={accelerator}", f"train.max_steps={steps}", f"output_dir={folder}"]
            config = validate(resolved(compose([*overrides.split(), *fixed])))
            run_together([config])
            speed = RunFolder(Path(folder)).summary()["samples_per_second"]
        return config.train.batch_size / speed / config.ensemble.size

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


def race(
    title: str, contenders: Mapping[str, Contender], ratios: Sequence[tuple[str, str]], rounds: int, unit: float = 1
) -> None:
    """Print each contender's median and range, times `unit`, and the same for some ratios taken round by round."""
    console.print(f"\n{title}")
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure() * unit)
    for first, second in ratios:
        results[f"{first} / {second}"] = [a / b for a, b in zip(results[first], results[second], strict=True)]
    rows = [[name, f"{median(of):.2f}", f"{min(of):.2f} to {max(of):.2f}"] for name, of in results.items()]
    print_table(["", "median", "range"], rows)
