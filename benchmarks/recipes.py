"""The tuned recipes, in units of the time that nanoGPT's CPU recipe takes. Each round is another seed."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.timing import Ratio, python
from lockstep.data.published import shakespeare
from lockstep.engines.compiling import missing_build_tool
from lockstep.experiments.builders.datasets import data_root
from lockstep.report.tables import print_table
from lockstep.runs.folder import RunFolder

_PEER = "nanoGPT's CPU recipe"
# What Lockstep tells glibc for itself: to keep freed memory.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


class Recipe(NamedTuple):
    overrides: str
    metric: str
    goal: float  # for the mean over the seeds
    units: float = 1  # of time that it may take
    whole_process: bool = True  # or else only its training steps

    def is_reached(self, score: float) -> bool:
        return score <= self.goal if self.metric == "loss" else score >= self.goal


class Result(NamedTuple):
    score: float
    seconds: float


_RECIPES = {
    "shakespeare": Recipe("experiment=shakespeare", "loss", 1.6, 1 / 2),
    "shakespeare, short, without start-up": Recipe(
        "experiment=shakespeare train.epochs=1 data.train_tokens=400000", "loss", 1.88, 1 / 5, whole_process=False
    ),
    "cifar_speedrun": Recipe("experiment=cifar_speedrun", "accuracy", 0.84),
}


def compare(rounds: int) -> list[Ratio]:
    settings: list[list[str]] = [[]] if missing_build_tool() else [[], ["--compile"]]
    for flags in settings:  # these runs fill the caches
        _run_peer([*flags, "--max-steps=1"])
    for recipe in _RECIPES.values():
        _run_recipe(recipe, "train.max_steps=0")

    peer: list[Result] = []
    results: dict[str, list[Result]] = {name: [] for name in _RECIPES}
    for seed in range(rounds):
        tried = [(_run_peer([*flags, f"--seed={seed}"]), flags) for flags in settings]
        fastest, flags = min(tried, key=lambda pair: pair[0].seconds)
        settings = [flags]  # the first round decides whether compiling pays
        peer.append(fastest)
        for name, recipe in _RECIPES.items():
            results[name].append(_run_recipe(recipe, f"seed={seed}"))

    rows = [[f"{_PEER}, {'compiled' if settings[0] else 'eager'}", "loss", "", *_cells(peer, peer)]]
    rows += [[name, each.metric, f"{each.goal}", *_cells(results[name], peer)] for name, each in _RECIPES.items()]
    print_table(["", "test", "goal", "mean", "by seed", "seconds", "units"], rows, labels=2)
    return [_ratio(name, recipe, results[name], peer) for name, recipe in _RECIPES.items()]


def _run_peer(flags: list[str]) -> Result:
    command = [
        sys.executable,
        "-m",
        "benchmarks.peers.nano_gpt",
        str(shakespeare(data_root(None), download=True)),
        *flags,
    ]
    start = time.perf_counter()
    loss = subprocess.check_output(command, env=os.environ | _ALLOCATOR, text=True)
    return Result(float(loss), time.perf_counter() - start)


def _run_recipe(recipe: Recipe, override: str) -> Result:
    arguments = ["-m", "experiments.train", *recipe.overrides.split(), override, "accelerator=cpu", "output_dir={}"]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        python(arguments, folder)
        seconds = time.perf_counter() - start
        summary = RunFolder(Path(folder)).summary()
    return Result(summary["test"][recipe.metric], seconds if recipe.whole_process else summary["train_seconds"])


def _units(results: list[Result], peer: list[Result]) -> list[float]:
    return [own.seconds / unit.seconds for own, unit in zip(results, peer, strict=True)]


def _cells(results: list[Result], peer: list[Result]) -> list[str]:
    scores, seconds = zip(*results, strict=True)
    each = " ".join(f"{score:.4f}" for score in scores)
    return [f"{fmean(scores):.4f}", each, f"{median(seconds):.1f}", f"{median(_units(results, peer)):.2f}"]


def _ratio(name: str, recipe: Recipe, results: list[Result], peer: list[Result]) -> Ratio:
    """A recipe that misses its goal has no speed to its credit."""
    reached = recipe.is_reached(fmean(result.score for result in results))
    speeds = [1 / units if reached else 0.0 for units in _units(results, peer)]
    return Ratio(f"{name}: {recipe.metric} of {recipe.goal}", _PEER, speeds, target=1 / recipe.units)
