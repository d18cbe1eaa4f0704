"""The ratios that have a target, as one picture."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.timing import Ratio


def draw(ratios: list[Ratio], path: Path) -> None:
    shown = [ratio for ratio in ratios if ratio.target][::-1]
    figure = Figure(figsize=(9, 1 + 0.33 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for row, ratio in enumerate(shown):
        middle, target = median(ratio.values), ratio.target or 1
        axes.barh(row, middle - 1, left=1, height=0.6, color="#7aa6d6" if middle >= target else "#e69f73")
        axes.plot([min(ratio.values), max(ratio.values)], [row, row], color="#333", linewidth=1)
        axes.plot(target, row, "|", color="#b22", markersize=14, markeredgewidth=2)
        axes.text(max(*ratio.values, target, 1) * 1.1, row, f"{middle:.3g}", va="center", fontsize=9)
    axes.set_yticks(range(len(shown)), [f"{ratio.work}, against {ratio.against}" for ratio in shown], fontsize=9)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50, 100], map(str, ticks))
    axes.set_xlabel("times better: median, range, and the target in red")
    axes.axvline(1, color="#333", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)
