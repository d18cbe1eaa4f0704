"""python -m benchmarks [NAME ...]: run some or all of the comparisons."""

import argparse
import importlib
import json
from pathlib import Path
from statistics import median

import torch

from benchmarks.chart import draw
from benchmarks.timing import Ratio, spread
from lockstep.core.matmul import prefers_onednn
from lockstep.engines.memory import keep_freed_memory
from lockstep.experiments.cli import run
from lockstep.report.console import console
from lockstep.report.tables import print_table

NAMES = (
    "single",
    "ensemble",
    "sweep",
    "fused",
    "halving",
    "mnist",
    "vit",
    "gpt",
    "quantize",
    "experts",
    "accumulators",
    "verdict",
    "sensitivity",
    "compilation",
    "recipes",
    "accuracy",
    "ranks",
    "memory",
    "startup",
    "diff",
    "faults",
)
_KEPT = Path("outputs/benchmarks")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="how often each contender is timed")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    keep_freed_memory()  # training sets this for itself, so the peers get it too
    console.print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    if not prefers_onednn():
        console.print("On this CPU fp32 matmuls stay with torch's default, so fp32 through oneDNN is plain fp32 here.")
    _KEPT.mkdir(parents=True, exist_ok=True)
    ratios: list[Ratio] = []
    for name in arguments.names or NAMES:
        ratios += (own := importlib.import_module(f"benchmarks.{name}").compare(arguments.rounds))
        (_KEPT / f"{name}.json").write_text(json.dumps(own))
    rows = [[ratio.work, ratio.against, *spread(ratio.values), _verdict(ratio)] for ratio in ratios]
    print_table(["work", "against", "times better", "range", "target"], rows, labels=2)
    files = [file for name in NAMES if (file := _KEPT / f"{name}.json").exists()]
    draw([Ratio(*each) for file in files for each in json.loads(file.read_text())], _KEPT / "speed.png")
    console.print(f"The latest figures of every benchmark, and a chart of them, are in {_KEPT}.")


def _verdict(ratio: Ratio) -> str:
    if ratio.target is None:
        return ""
    return f"{ratio.target:.3g}, {'met' if median(ratio.values) >= ratio.target else 'MISSED'}"


run(main)
