"""The tables that close a run and a sweep."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from lockstep.report.console import console

_SPLITS = ("val", "test", "out_of_bag", "out_of_fold")
_CLASS_ROWS = 10
_OF_ONE = "  of one member"
_ROWS = {
    "count": "samples",
    "loss": "loss",
    "perplexity": "perplexity",
    "member_perplexity": _OF_ONE,
    "accuracy": "accuracy",
    "member_accuracy": _OF_ONE,
    "auc": "AUC",
    "member_auc": _OF_ONE,
    "f1": "F1",
    "member_f1": _OF_ONE,
    "custom": "custom metric",
    "member_custom": _OF_ONE,
    "calibration_error": "calibration error",
    "rmse": "root mean square error",
    "member_rmse": _OF_ONE,
    "mae": "mean absolute error",
    "r2": "variance explained",
    "disagreement": "disagreement",
}


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns are text, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)


def show(key: str, value: Any) -> str:
    """A score as it is printed, or the mean and standard deviation of one."""
    if isinstance(value, dict):
        return f"{show(key, value['mean'])} ± {show(key, value['std'])}"
    if value is None:
        return "-"
    if 999.95 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return format(value, {"count": ",", "accuracy": ".2%"}.get(key, "#.4g"))


def further_numbers(scores: Mapping[str, Any]) -> list[str]:
    """The names of the scores that only a user's objective has."""
    return [key for key in scores if key not in (*_ROWS, "per_class") and not key.startswith("member_")]


def print_scores(summary: dict[str, Any]) -> None:
    """The scores by split, then the test accuracy by class."""
    splits = {name: summary[name] for name in _SPLITS if summary.get(name, {}).get("count")}
    classifies = "per_class" in splits["test"]
    labels = _ROWS | {"count": "tokens" if "perplexity" in splits["test"] else "samples"}
    styles = {"calibration_error": "accuracy", "r2": "accuracy", "disagreement": "accuracy" if classifies else "rmse"}
    rows = [
        [label, *(show(styles.get(key, key.removeprefix("member_")), scores[key]) for scores in splits.values())]
        for key, label in (labels | {key: key for key in further_numbers(splits["test"])}).items()
        if key in splits["test"]
    ]
    print_table(["", *(name.replace("_", " ") for name in splits)], rows)
    if not classifies:
        return

    cells = [(name, show("accuracy", accuracy)) for name, accuracy in splits["test"]["per_class"].items()]
    across = min(4, -(-len(cells) // _CLASS_ROWS))
    down = -(-len(cells) // across)
    grid = [[text for cell in cells[row::down] for text in cell] for row in range(down)]
    print_table(["class", "test accuracy"] * across, grid)


def print_scores_by_setting(points: Sequence[dict[str, str]], summaries: Sequence[dict[str, Any]]) -> None:
    """A row for each point, which has the values of the swept keys."""
    columns = [
        (split, key)
        for split in ("val", "test")
        for key in ("loss", "perplexity", "accuracy", "rmse")
        if any(key in summary.get(split, {}) for summary in summaries)
    ]
    header = [*points[0], *(f"{split} {key}" for split, key in columns)]
    rows = [
        [*point.values(), *(show(key, summary.get(split, {}).get(key)) for split, key in columns)]
        for point, summary in zip(points, summaries, strict=True)
    ]
    shares = [summary["precision"].get("coverage") for summary in summaries]
    if any(share is not None for share in shares):
        header.append("coverage")
        for row, share in zip(rows, shares, strict=True):
            row.append("-" if share is None else f"{share:.1%}")
    print_table(header, rows, labels=len(points[0]))
