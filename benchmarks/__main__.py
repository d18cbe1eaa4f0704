"""python -m benchmarks [NAME ...]: run some or all of the comparisons."""

import argparse
import importlib

import torch

from experiments.builders.machine import keep_freed_memory
from experiments.cli import run
from lockstep.report.console import console

NAMES = ("ensemble", "mnist", "vit", "sweep", "gpu")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; by default all but gpu")
    parser.add_argument("--rounds", type=int, default=5, help="how often each contender is timed")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    keep_freed_memory()  # training sets this for itself, so the peers get it too
    console.print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name in arguments.names or NAMES[:-1]:
        importlib.import_module(f"benchmarks.{name}").compare(arguments.rounds)


run(main)
