"""The CIFAR-10 ViT on two ranks of one thread, against one."""

import tempfile
from pathlib import Path

from benchmarks.timing import Contender, Ratio, python, race
from benchmarks.vit import RECIPE
from lockstep.runs.folder import RunFolder


def compare(rounds: int) -> list[Ratio]:
    contenders = {"1 rank of one thread": _on("launcher=local"), "2 ranks": _on("launcher=torchrun launcher.nproc=2")}
    results = race("The CIFAR-10 ViT, milliseconds per step of 16 images", contenders, rounds, unit=1e3)
    return [Ratio.of("The ViT on 2 ranks", results, "2 ranks", "1 rank of one thread")]


def _on(launcher: str) -> Contender:
    def measure() -> float:
        with tempfile.TemporaryDirectory() as folder:
            overrides = f"model=vit {RECIPE} accelerator=cpu train.max_steps=100 {launcher} output_dir={{}}"
            python(["-m", "experiments.train", *overrides.split()], folder, OMP_NUM_THREADS="1")
            return 16 / RunFolder(Path(folder)).summary()["samples_per_second"]

    return measure
