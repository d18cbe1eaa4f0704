"""Successive halving against the whole fused grid, whole process: 27 settings of an MLP on MNIST, with 3 seeds each."""

import tempfile
import time
from pathlib import Path

from benchmarks.timing import Contender, Ratio, python, race
from lockstep.experiments.running.manifest import SweepManifest, label
from lockstep.experiments.sweeps.tabulation import read_entries
from lockstep.report.ranking import Setting, ranked
from lockstep.report.tables import print_table

_GRID = (
    "-m experiments.train -m launcher=fused accelerator=cpu data=mnist data.val_fraction=0.1 metric=loss "
    "model=mlp model.hidden=[64] optimizer=adamw schedule=cosine train.epochs=3 train.batch_size=128 "
    "train.eval_every=null optimizer.lr=0.001,0.005,0.025 optimizer.beta1=0.5,0.9,0.97 "
    "optimizer.weight_decay=0,0.1,1 seed=0,1,2 output_dir={}"
)
_WHOLE, _HALVING = "the whole fused grid", "search=halving"


def compare(rounds: int) -> list[Ratio]:
    winners: dict[str, Setting] = {}

    def sweep(name: str, *overrides: str) -> Contender:
        def measure() -> float:
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                python([*_GRID.split(), *overrides], folder)
                seconds = time.perf_counter() - start
                entries, _ = read_entries(SweepManifest.read(Path(folder)))
                winners[name] = ranked(entries)[0]
            return seconds

        return measure

    contenders = {_WHOLE: sweep(_WHOLE), _HALVING: sweep(_HALVING, "search=halving")}
    results = race("27 settings with 3 seeds each, seconds for the whole process", contenders, rounds)
    _print_winners(winners)
    return [Ratio.of("Halving over 27 settings", results, _HALVING, _WHOLE)]


def _print_winners(winners: dict[str, Setting]) -> None:
    rows = [[name, label(own.point), own.spread("val/loss"), own.spread("test/loss")] for name, own in winners.items()]
    print_table(["", "winner", "val loss", "test loss"], rows, labels=2)
