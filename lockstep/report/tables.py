"""The tables that close a run and a sweep."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.table import Table

from lockstep.report.console import console

_SPLITS = ("val", "test", "out_of_bag", "out_of_fold")
_CLASS_ROWS = 10


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns are text, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def print_scores(summary: dict[str, Any]) -> None:
    """The scores by split, then the test accuracy by class."""
    splits = {name: summary[name] for name in _SPLITS if summary.get(name, {}).get("count")}
    formats = {
        "count": ("samples", "{:,}".format),
        "loss": ("loss", lambda loss: "-" if loss is None else f"{loss:.4f}"),
        "accuracy": ("accuracy", percent),
        "member_accuracy": ("  of one member", lambda of: f"{percent(of['mean'])} ± {percent(of['std'])}"),
        "calibration_error": ("calibration error", percent),
        "disagreement": ("disagreement", percent),
    }
    rows = [
        [label, *(show(scores[key]) for scores in splits.values())]
        for key, (label, show) in formats.items()
        if key in splits["test"]
    ]
    print_table(["", *(name.replace("_", " ") for name in splits)], rows)

    cells = [(name, percent(accuracy)) for name, accuracy in splits["test"]["per_class"].items()]
    across = min(4, -(-len(cells) // _CLASS_ROWS))
    down = -(-len(cells) // across)
    grid = [[text for cell in cells[row::down] for text in cell] for row in range(down)]
    print_table(["class", "test accuracy"] * across, grid)
