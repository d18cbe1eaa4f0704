"""A verdict in words, from what verdict.json holds: for the terminal and for its page."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.report.console import console
from lockstep.report.tables import print_table

VERDICT_FILE = "verdict.json"
_MISSED = 0.05  # the chance that none of the seeds shows a failure


def read_verdict(folder: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if "candidates" in (report := json.loads((folder / VERDICT_FILE).read_bytes())):
            return report
    raise UserError(f"{folder / VERDICT_FILE} is damaged. Run the verdict's command again, which rewrites it.")


def signed(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return "-"
    return f"{share:+z.3%}" if abs(share) < 5e-5 else f"{share:+.2%}"


def span(interval: Sequence[float | None]) -> str:
    low, high = map(signed, interval)
    return "-" if low == "-" else f"{low} to {high}"


def with_interval(gap: float, interval: Sequence[float]) -> str:
    if math.isinf(gap):
        return "diverged"
    return f"{signed(gap)} ({span(interval)})" if math.isfinite(interval[0]) else signed(gap)


def remark(candidate: dict[str, Any]) -> str:
    """Why a candidate has no interval, or what it would take to decide it."""
    if reason := candidate["error"] or candidate.get("reason"):
        return reason
    if diverged := candidate["gaps"].count(None):
        return f"It diverged on {diverged} of {candidate['seeds']} seeds."
    if candidate["seeds"] and not any(candidate["gaps"]):
        return "Every loss is exactly the baseline's. Check that the change has any effect here."
    if candidate["outcome"] != "undecided" or not candidate["seeds"]:
        return ""
    if more := candidate["more_seeds"]:
        total = candidate["seeds"] + more
        return f"It needs about {more} more seed{'s' * (more > 1)}, and so verdict.max_seeds={total} or more."
    return "It would need over 1,000 seeds at this verdict.margin."


def limits(report: dict[str, Any]) -> list[str]:
    """What the verdict does not show."""
    seeds = [each["seeds"] for each in report["candidates"] if each["outcome"] in ("same", "better")]
    key = report["baseline"]["overrides"][0].lstrip("+").partition("=")[0]
    score = "score" if report.get("script") else "test loss"
    found = [f"This holds for the final {score} of this model, data and length. A longer or larger run may differ."]
    if seeds:
        missed = 1 - _MISSED ** (1 / min(seeds))
        found.append(f"With {min(seeds)} seeds, it could have missed a failure on up to {missed:.0%} of all seeds.")
    if key.partition(".")[0] == "precision":
        scored = (
            "A script that scores the model it has trained does so" if report.get("script") else "Each run is scored"
        )
        found.append(f"{scored} in its own precision, so a gap includes the rounding of the forward pass.")
    if key.partition(".")[0] != "optimizer" or key == "optimizer":
        found.append("No learning rate was tuned for a candidate.")
    return found


def print_verdict(report: dict[str, Any]) -> None:
    candidates = report["candidates"]
    score = "The script's score" if report.get("script") else "Test loss"
    console.print(f"\n{score} against {report['baseline']['overrides'][0]}, with a margin of ±{margin_of(report)}")
    rows = [
        [each["overrides"][0], each["outcome"], signed(each["gap"]), span(each["interval"]), str(each["seeds"])]
        for each in candidates
    ]
    header = ["candidate", "outcome", "gap", "90% interval", "seeds"]
    if has_coverage(report):
        header.append("coverage")
        rows = [[*row, coverage_of(each)] for row, each in zip(rows, candidates, strict=True)]
    print_table(header, rows, labels=2)
    remarks = [f"{each['overrides'][0]}: {remark(each)}" for each in candidates if remark(each)]
    console.print("\n".join([*remarks, *report["caveats"], *limits(report)]), soft_wrap=True)


def has_coverage(report: dict[str, Any]) -> bool:
    return any(each.get("coverage") is not None for each in report["candidates"])


def coverage_of(candidate: dict[str, Any]) -> str:
    return "-" if candidate.get("coverage") is None else f"{candidate['coverage']:.1%}"


def margin_of(report: dict[str, Any]) -> str:
    return f"{100 * report['margin']:.4g}%"
