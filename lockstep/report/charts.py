"""The charts of a run."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from lockstep.report.canvas import (
    BLUE,
    GREEN,
    GREY,
    HALF,
    ORANGE,
    Array,
    Legend,
    chart,
    in_percent,
    in_whole_numbers,
    label,
    logarithmic_if_wide,
)
from lockstep.report.history import Curve

_SPLITS = {"train": BLUE, "val": GREEN, "test": ORANGE}
_BUCKETS = 300


def curves(axes: Axes, metric: str, splits: Mapping[str, Curve]) -> Legend:
    """Its size is left to the caller, who knows what stands beside it."""
    for split, (steps, values) in splits.items():
        if len(steps) > _BUCKETS:  # the mean of each stretch, inside a band from its least to its greatest
            starts = np.unique(np.geomspace(1, len(steps), 20, endpoint=False, dtype=int) - 1)
            starts = np.union1d(starts, np.linspace(0, len(steps), _BUCKETS, endpoint=False, dtype=int))
            band = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
            steps, values = (np.add.reduceat(a, starts) / np.diff(starts, append=len(a)) for a in (steps, values))
            axes.fill_between(steps, *band, color=_SPLITS[split], alpha=0.2, linewidth=0)
        axes.plot(steps, values, color=_SPLITS[split], marker="o" if len(steps) <= 25 else "")
    if metric == "accuracy":
        in_percent(axes.yaxis)
    elif metric == "lr":
        axes.set_ylim(0, 1.15 * splits["train"].values.max() or 1)
    else:
        logarithmic_if_wide(axes, "y", np.concatenate([curve.values for curve in splits.values()]))
    in_whole_numbers(axes.xaxis)
    axes.set_xlabel("step")
    axes.set_xlim(0, 1.03 * max(1, *(curve.steps[-1] for curve in splits.values())))
    return [(split, _SPLITS[split]) for split in splits] if metric not in ("lr", "grad_norm", "loss_scale") else []


@chart(*HALF)
def reliability(axes: Axes, bins: Array) -> Legend:
    count, confidence, hits = bins[bins[:, 0] > 0].T
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle=(0, (4, 3)))
    axes.plot(confidence / count, hits / count, color=BLUE, alpha=0.4)
    axes.scatter(confidence / count, hits / count, 12 + 110 * np.sqrt(count / count.sum()), BLUE, lw=0, clip_on=False)
    axes.set(xlim=(0, 1.01), ylim=(0, 1.02), xlabel="confidence", ylabel="accuracy")
    in_percent(axes.xaxis)
    in_percent(axes.yaxis)
    return [("observed", BLUE), ("perfectly calibrated", GREY)]


@chart(*HALF)
def confidence(axes: Axes, bins: Array) -> Legend:
    count, _, hits = bins.T
    edges = np.linspace(0, 1, len(bins) + 1)
    axes.stairs(count, edges, fill=True, color=ORANGE, linewidth=0)
    axes.stairs(hits, edges, fill=True, color=BLUE, linewidth=0)
    axes.set(xlim=(0, 1.01), xlabel="confidence", ylabel="samples")
    in_percent(axes.xaxis)
    in_whole_numbers(axes.yaxis)
    return [("right", BLUE), ("wrong", ORANGE)]


@chart(*HALF)
def histogram(axes: Axes, values: Sequence[float] | Array, mark: tuple[str, float], of: str, counted: str) -> Legend:
    """How a quantity is spread, with a line at the value that `mark` names."""
    counts, edges = np.histogram(values, np.clip(2 * int(len(values) ** 0.5), 8, 50))
    axes.stairs(counts, edges, fill=True, color=BLUE, alpha=0.75, linewidth=0)
    axes.axvline(mark[1], color=ORANGE)
    axes.set(xlabel=of, ylabel=counted)
    in_whole_numbers(axes.yaxis)
    if of.endswith("accuracy"):
        in_percent(axes.xaxis)
    return [(counted, BLUE), (mark[0], ORANGE)]


@chart(*HALF)
def predicted_against_true(axes: Axes, true: Array, predicted: Array, target: str) -> Legend:
    axes.plot(*[[true.min(), true.max()]] * 2, color=ORANGE, linewidth=1.2, zorder=3)
    axes.plot(true, predicted, "o", color=BLUE, alpha=0.45)
    axes.set(xlabel=f"true {label(target, 40)}", ylabel="predicted")
    return [("samples", BLUE), ("no error", ORANGE)]
