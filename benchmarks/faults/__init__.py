"""How many known faults `lockstep diff` finds and places, and how often a harmless change alarms it."""

import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.faults.cases import FAULTS, HARMLESS, Fault, Harmless
from benchmarks.faults.forking import forked_scripts
from benchmarks.timing import TORCHRUN, Ratio
from lockstep.report.console import console
from lockstep.scripts.diff import diff
from lockstep.scripts.record import Options, Record, make_record

SCRIPT = Path(__file__).with_name("train.py")
SEEDS = range(5)


def compare(_rounds: int) -> list[Ratio]:
    score(FAULTS, HARMLESS, SEEDS)
    return []


def score(faults: Sequence[Fault], harmless: Sequence[Harmless], seeds: Sequence[int]) -> None:
    """Print each answer, and the totals. A fault runs with the first seed, and a harmless change with every seed."""
    found = placed = alarms = 0
    with tempfile.TemporaryDirectory() as folder:
        for fault in faults:
            result = diff_case(fault, seeds[0], Path(folder))
            found += result["same"] is False
            placed += (right := is_placed(fault, result))
            _print(fault, seeds[0], result, right)
        for seed in seeds:
            for change in harmless:
                result = diff_case(change, seed, Path(folder))
                alarms += not result["same"]
                _print(change, seed, result, result["same"])
    console.print(f"\nOf {len(faults)} faults, {found} were found, and {placed} at the right step and place.")
    console.print(f"Of {len(harmless) * len(seeds)} runs of {len(harmless)} harmless changes, {alarms} did not pass.")


def diff_case(case: Fault | Harmless, seed: int, folder: Path) -> dict[str, Any]:
    """The diff.json of a case against a record of its baseline, which is made once and kept in `folder`."""
    record = folder / "-".join([str(seed), *case.both.split()])
    with forked_scripts():
        if not record.exists():
            make_record(command(seed, case.both), record, folder / "baseline.log", Options())
        return diff(Record(record), command(seed, f"{case.both} {case.switch}"), folder, Options())


def command(seed: int, switches: str) -> list[str]:
    launcher = [*TORCHRUN, "--nproc-per-node=2"] if {"ddp", "fsdp"} & set(switches.split()) else []
    return [sys.executable, *launcher, str(SCRIPT), str(seed), *switches.split()]


def is_placed(fault: Fault, result: dict[str, Any]) -> bool:
    if result["same"] is not False:
        return False
    first = result["first"]
    return first["step"] == fault.step and bool(re.fullmatch(fault.place, f"{first['kind']} {first['name']}"))


def _print(case: Fault | Harmless, seed: int, result: dict[str, Any], right: bool) -> None:
    first = result["first"]
    place = f"step {first['step']}, {first['kind']} {first['name']}: " if first else ""
    line = f"{'right' if right else 'WRONG'}  {case.switch:26} seed {seed}  {place}{result['explanation']}"
    console.print(line, soft_wrap=True)
