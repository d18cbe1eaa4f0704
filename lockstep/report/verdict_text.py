"""A verdict in words, from what verdict.json holds: for the terminal and for its page."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.migration.configs import upgrade_verdict
from lockstep.report.console import console
from lockstep.report.numerals import number
from lockstep.report.tables import print_table

VERDICT_FILE = "verdict.json"
_MISSED = 0.05  # the chance that none of the seeds shows a failure
_METRICS = {"auc": "AUC", "f1": "F1", "custom": "score"}

Report = dict[str, Any]
Side = dict[str, Any]  # the entry of the baseline, of a candidate or of a trend
Columns = dict[str, Callable[[Side], str]]


def read_verdict(folder: Path) -> Report:
    with suppress(ValueError):
        if "candidates" in (report := json.loads((folder / VERDICT_FILE).read_bytes())):
            return upgrade_verdict(report)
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


def margin_of(report: Report) -> str:
    return f"{100 * report['margin']:.4g}%"


def score_of(report: Report) -> str:
    return "score" if report["script"] else f"test {_METRICS.get(report['metric'], report['metric'])}"


def value_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def name_of(report: Report, side: Side) -> str:
    return side["overrides"][0] + (f" at {report['across']}={value_of(side['at'])}" if "at" in side else "")


def groups(report: Report) -> list[tuple[Side, list[Side]]]:
    """The baseline and its candidates, at each value of `verdict.across`."""
    if not report["across"]:
        return [(report["baseline"], report["candidates"])]
    return [(own, [each for each in report["candidates"] if each["at"] == own["at"]]) for own in report["baselines"]]


def _data_of(side: Side) -> str | None:
    unit = "tokens" if side["tokens_per_parameter"] else "samples"
    return side[f"{unit}_per_parameter"] and f"{number(side[f'{unit}_per_parameter'], 3)} {unit} a parameter"


def _baselines_precision(report: Report) -> str | None:
    return next((baseline["precision"] for baseline, _ in groups(report) if baseline["precision"]), None)


def heading(report: Report, baseline: Side) -> str:
    """What sets a group apart, if anything does."""
    parts = []
    if "at" in baseline:
        data = _data_of(baseline)
        parts.append(f"At {report['across']}={value_of(baseline['at'])}{f', which is {data}' if data else ''}.")
    if "tuned" in baseline:
        parts.append(f"The baseline does best at {report['tune']}={value_of(baseline['tuned'])}.")
    return " ".join(parts)


def columns(report: Report) -> Columns:
    """The numbers in a candidate's row, by their titles. One that no candidate has is left out."""

    def optional(key: str, title: str, show: Callable[[Any], str]) -> Columns:
        is_used = any(each.get(key) is not None for each in report["candidates"])
        return {title: lambda each: "-" if each[key] is None else show(each[key])} if is_used else {}

    def tuned(each: Side) -> str:
        return value_of(each["tuned"]) if "tuned" in each else "-"

    precision = _baselines_precision(report)
    is_ambiguous = any(each["precision"] == precision for each in report["candidates"])
    return {
        **({report["tune"]: tuned} if any("tuned" in each for each in report["candidates"]) else {}),
        "gap": lambda each: signed(each["gap"]),
        "90% interval": lambda each: span(each["interval"]),
        "seeds": lambda each: str(each["seeds"]),
        **optional("gap_unquantized", "scored as baseline" if is_ambiguous else f"scored in {precision}", signed),
        **optional("more_data", "more data", "{:+.0%}".format),
        **optional("coverage", "coverage", "{:.1%}".format),
    }


TREND_COLUMNS: Columns = {
    "change in the gap": lambda each: signed(each["change"]),
    "90% interval": lambda each: span(each["interval"]),
    "seeds": lambda each: str(each["seeds"]),
}


def trend_heading(report: Report) -> str:
    first, *_, last = (value_of(each["at"]) for each in report["baselines"])
    return f"The trend from {report['across']}={first} to {last}."


def remark(candidate: Side) -> str:
    """Why a candidate has no interval, or what it would take to decide it."""
    if reason := candidate.get("error") or candidate["reason"]:
        return reason
    if "change" in candidate:
        return ""
    if diverged := candidate["gaps"].count(None):
        return f"It diverged on {diverged} of {candidate['seeds']} seeds."
    if candidate["seeds"] and not any(candidate["gaps"]):
        return "Every score is exactly the baseline's. Check that the change has any effect here."
    if candidate["outcome"] != "undecided" or not candidate["seeds"]:
        return ""
    if more := candidate["more_seeds"]:
        total = candidate["seeds"] + more
        return f"It needs about {more} more seed{'s' * (more > 1)}, and so verdict.max_seeds={total} or more."
    return "It would need over 1,000 seeds at this verdict.margin."


def limits(report: Report) -> list[str]:
    """What the verdict does not show, and the key that would show it."""
    candidates = report["candidates"]
    key = report["baseline"]["overrides"][0].lstrip("+").partition("=")[0]
    if report["across"]:
        found = [f"This holds for the values of {report['across']} that were measured, and is no forecast beyond them."]
    else:
        data = _data_of(report["baseline"])
        found = [
            f"This holds for the final {score_of(report)} of this model and data, at {data or 'this length'}. "
            "A longer or larger run may differ, which verdict.across measures."
        ]
    if seeds := [each["seeds"] for each in candidates if each["outcome"] in ("same", "better")]:
        missed = 1 - _MISSED ** (1 / min(seeds))
        found.append(f"With {min(seeds)} seeds, it could have missed a failure on up to {missed:.0%} of all seeds.")
    if key.partition(".")[0] == "precision" and all(each["gap_unquantized"] is None for each in candidates):
        scored = "A script that scores the model it has trained does so" if report["script"] else "Each run is scored"
        can_rescore = report["script"] and _baselines_precision(report) == "fp32"
        way = " verdict.rescore=true tells the two apart." if can_rescore else ""
        found.append(f"{scored} in its own precision, so a gap includes the rounding of the forward pass.{way}")
    if report["tune"]:
        found.append(f"Only {report['tune']} was tuned.")
    elif key.partition(".")[0] != "optimizer" or key == "optimizer":
        found.append("No learning rate was tuned. With verdict.tune, each side trains at its best one.")
    return found


def print_verdict(report: Report) -> None:
    score = "The script's score" if report["script"] else f"T{score_of(report)[1:]}"
    console.print(f"\n{score} against {report['baseline']['overrides'][0]}, with a margin of ±{margin_of(report)}")
    for baseline, candidates in groups(report):
        _print_rows(heading(report, baseline), "outcome", columns(report), candidates)
    if report["across"]:
        _print_rows(trend_heading(report), "trend", TREND_COLUMNS, report["trends"])
    sides = (*report["candidates"], *report.get("trends", ()))
    remarks = [f"{name_of(report, each)}: {remark(each)}" for each in sides if remark(each)]
    console.print("\n".join([*remarks, *report["caveats"], *limits(report)]), soft_wrap=True)


def _print_rows(above: str, outcome: str, numbers: Columns, sides: Sequence[Side]) -> None:
    if above:
        console.print(above, soft_wrap=True)
    rows = [[each["overrides"][0], each["outcome"], *(show(each) for show in numbers.values())] for each in sides]
    print_table(["candidate", outcome, *numbers], rows, labels=2)
