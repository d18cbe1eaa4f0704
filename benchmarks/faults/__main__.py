"""python -m benchmarks.faults [SWITCH ...] [--seeds SEED ...]: some of the cases, or other seeds."""

import argparse

from benchmarks.faults import SEEDS, score
from benchmarks.faults.cases import FAULTS, HARMLESS

parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
parser.add_argument("switches", nargs="*", metavar="SWITCH", help="of those in cases.py; by default all")
parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, metavar="SEED")
arguments = parser.parse_args()
known = {case.switch for case in FAULTS + HARMLESS}
chosen = set(arguments.switches) or known
if unknown := chosen - known:
    parser.error(f"there is no case {', '.join(unknown)}; choose from {', '.join(sorted(known))}")
faults = [fault for fault in FAULTS if fault.switch in chosen]
score(faults, [change for change in HARMLESS if change.switch in chosen], arguments.seeds)
