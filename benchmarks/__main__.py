"""python -m benchmarks [NAME ...]: run some or all of the comparisons."""

import argparse
import importlib
import json
from pathlib import Path

import torch

from benchmarks.timing import Ratio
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
    "sensitivity",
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
        (_KEPT / f"{name}.json").write_text(json.dumps([ratio._asdict() for ratio in own]))
    header = ["work", "against", "ours", "theirs", "times better", "range"]
    print_table(header, [ratio.cells() for ratio in ratios], labels=2)
    console.print(f"The figures of each round are in {_KEPT}.")


run(main)
