"""The tuned recipes' scores and times, beside those of nanoGPT's CPU recipe. Each round is another seed."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.timing import Ratio, python, spread
from lockstep.data.published import shakespeare
from lockstep.engines.compiling import missing_build_tool
from lockstep.experiments.builders.datasets import data_root
from lockstep.report.tables import print_table
from lockstep.runs.folder import RunFolder

_PEER = "nanoGPT's CPU recipe"
# What Lockstep tells glibc for itself: to keep freed memory.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
_RECIPES = {"shakespeare": "loss", "cifar_speedrun": "accuracy"}  # each with its metric


class Result(NamedTuple):
    score: float
    seconds: float


def compare(rounds: int) -> list[Ratio]:
    settings: list[list[str]] = [[]] if missing_build_tool() else [[], ["--compile"]]
    for flags in settings:  # these runs fill the caches
        _run_peer([*flags, "--max-steps=1"])
    for recipe in _RECIPES:
        _run_recipe(recipe, "train.max_steps=0")

    peer: list[Result] = []
    results: dict[str, list[Result]] = {name: [] for name in _RECIPES}
    for seed in range(rounds):
        tried = [(_run_peer([*flags, f"--seed={seed}"]), flags) for flags in settings]
        fastest, flags = min(tried, key=lambda pair: pair[0].seconds)
        settings = [flags]  # the first round decides whether compiling pays
        peer.append(fastest)
        for recipe in _RECIPES:
            results[recipe].append(_run_recipe(recipe, f"seed={seed}"))

    rows = [[f"{_PEER}, {'compiled' if settings[0] else 'eager'}", "loss", *_cells(peer)]]
    rows += [[name, metric, *_cells(results[name])] for name, metric in _RECIPES.items()]
    print_table(["", "test", "mean", "by seed", "seconds", "range"], rows, labels=2)
    ours, theirs = ([result.seconds for result in side] for side in (results["shakespeare"], peer))
    return [Ratio("experiment=shakespeare", _PEER, ours, theirs)]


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


def _run_recipe(recipe: str, override: str) -> Result:
    arguments = ["-m", "experiments.train", f"experiment={recipe}", override, "accelerator=cpu", "output_dir={}"]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        python(arguments, folder)
        seconds = time.perf_counter() - start
        summary = RunFolder(Path(folder)).summary()
    return Result(summary["test"][_RECIPES[recipe]], seconds)


def _cells(results: list[Result]) -> list[str]:
    scores, seconds = zip(*results, strict=True)
    return [f"{fmean(scores):.4f}", " ".join(f"{score:.4f}" for score in scores), *spread(list(seconds))]
