"""How many known faults `lockstep diff` finds and places, and how often a harmless change alarms it."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.faults.cases import FAULTS, HARMLESS, Fault, Harmless
from benchmarks.timing import TORCHRUN, Ratio, python
from lockstep.report.console import console

SCRIPT = Path(__file__).with_name("train.py")
SEEDS = range(5)


def compare(_rounds: int) -> list[Ratio]:
    score(FAULTS, HARMLESS, SEEDS)
    return []


def score(faults: Sequence[Fault], harmless: Sequence[Harmless], seeds: Sequence[int]) -> None:
    """Print each answer, and the totals. A fault runs with the first seed, and a harmless change with every seed."""
    found = placed = alarms = 0
    with tempfile.TemporaryDirectory() as records:
        for fault in faults:
            report = diff(fault, seeds[0], Path(records))
            found += bool(report.get("first"))
            placed += (right := is_placed(fault, report))
            _print(fault, seeds[0], report, right)
        for seed in seeds:
            for change in harmless:
                report = diff(change, seed, Path(records))
                alarms += not report["same"]
                _print(change, seed, report, report["same"])
    console.print(f"\nOf {len(faults)} faults, {found} were found, and {placed} at the right step and place.")
    console.print(f"Of {len(harmless) * len(seeds)} runs of {len(harmless)} harmless changes, {alarms} did not pass.")


def diff(case: Fault | Harmless, seed: int, records: Path) -> dict[str, Any]:
    """The diff.json of a case against a record of its baseline, which is made once and kept in `records`."""
    record = records / "-".join([str(seed), *case.both.split()])
    if not record.exists():
        python(["-m", "experiments.record", "output_dir={}", "--", *command(seed, case.both)], str(record))
    with tempfile.TemporaryDirectory() as folder:
        candidate = shlex.join(command(seed, f"{case.both} {case.switch}"))
        words = [sys.executable, "-m", "experiments.diff", str(record), candidate, f"output_dir={folder}/diff"]
        result = subprocess.run(words, capture_output=True, text=True, check=False)
        report = Path(folder, "diff/diff.json")
        return json.loads(report.read_text()) if report.exists() else {"same": False, "error": result.stderr}


def command(seed: int, switches: str) -> list[str]:
    launcher = [*TORCHRUN, "--nproc-per-node=2"] if {"ddp", "fsdp"} & set(switches.split()) else []
    return [sys.executable, *launcher, str(SCRIPT), str(seed), *switches.split()]


def is_placed(fault: Fault, report: dict[str, Any]) -> bool:
    if not (first := report.get("first")):
        return False
    return first["step"] == fault.step and bool(re.fullmatch(fault.place, f"{first['kind']} {first['name']}"))


def _print(case: Fault | Harmless, seed: int, report: dict[str, Any], right: bool) -> None:
    if first := report.get("first"):
        answer = f"step {first['step']}, {first['kind']} {first['name']}"
    else:
        answer = "same" if report["same"] else f"no answer {report.get('error', '')}"
    console.print(f"{'right' if right else 'WRONG'}  {case.switch:26} seed {seed}  {answer}")
