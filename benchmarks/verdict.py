"""The README's verdict on FP8 and NVFP4 for a small GPT, as a whole process, against release c7866f0."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.releases import ROOT, exported
from benchmarks.timing import Contender, Ratio, python, race
from lockstep.report.console import console

_RELEASE = "c7866f0"
_VERDICT = "-m experiments.verdict model=gpt model.width=64 data.train_tokens=300000 precision=fp32,fp8,nvfp4"
_NOT_THE_SAME = 1  # the command's exit status, since NVFP4 is worse than fp32


def compare(rounds: int) -> list[Ratio]:
    with exported(_RELEASE) as release:
        checkouts = {"ours": ROOT, _RELEASE: release}
        contenders: dict[str, Contender] = {name: partial(_seconds, name, path) for name, path in checkouts.items()}
        results = race("The README's verdict, seconds for the whole process", contenders, rounds)
    return [Ratio.of("The README's verdict", results, "ours", _RELEASE, target=2)]


def _seconds(name: str, checkout: Path) -> float:
    """It also prints the outcomes, since a verdict that needs more seeds takes longer."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        python([*_VERDICT.split(), "accelerator=cpu", "output_dir={}/verdict"], folder, _NOT_THE_SAME, checkout)
        seconds = time.perf_counter() - start
        report = json.loads(Path(folder, "verdict/verdict.json").read_text())
    if report["status"] != "finished" or any(candidate["error"] for candidate in report["candidates"]):
        raise RuntimeError(f"The verdict of {name} failed: {report}")  # which has the same exit status
    outcomes = (
        f"{each['overrides'][0]} is {each['outcome']} after {each['seeds']} seeds" for each in report["candidates"]
    )
    console.print(f"{name}: {', '.join(outcomes)}")
    return seconds
