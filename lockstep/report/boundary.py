"""Maps of the plane of a classifier's two inputs: what it predicts, and where its members disagree."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba_array

from lockstep.report.canvas import GREY, INK, PALETTE, SQUARE, Array, Chart, Legend, chart, label

_VIOLETS = ("#ffffff", "#d9c8f5", "#9a6fe0", "#4d2596")


class _Plane(NamedTuple):
    names: list[str]
    extent: Array  # [2, 2]: each input's first and last value on the grid
    points: Array  # [2, samples]


def maps(exhibits: Mapping[str, Array], data_info: Mapping[str, Any]) -> dict[str, Chart]:
    if "boundary/extent" not in exhibits:
        return {}
    columns = [column for column in data_info["columns"] if "mean" in column]
    if len(columns) != 2:
        columns = [
            {"name": f"{k} input", "mean": data_info["mean"][0], "std": data_info["std"][0]}
            for k in ("first", "second")
        ]
    mean, std = (np.array([[column[key]] for column in columns]) for key in ("mean", "std"))
    extent, points = (values * std + mean for values in (exhibits["boundary/extent"], exhibits["sample/inputs"].T))
    plane = _Plane([label(column["name"], 40) for column in columns], extent, points)
    probabilities = np.nan_to_num(exhibits["boundary/probabilities"].astype(float))
    found = {"boundary": _prediction(plane, probabilities, exhibits["sample/label"], data_info["classes"])}
    if "boundary/disagreement" in exhibits:
        found["disagreement"] = _disagreement(plane, exhibits["boundary/disagreement"].astype(float))
    return found


@chart(*SQUARE)
def _prediction(axes: Axes, plane: _Plane, probabilities: Array, labels: Array, classes: Sequence[str]) -> Legend:
    colours = to_rgba_array([PALETTE[k % len(PALETTE)] for k in range(len(classes))])[:, :3]
    choices = probabilities.argmax(-1)
    lead = np.ptp(np.sort(probabilities)[..., -2:], -1, keepdims=True)
    _paint(axes, plane, 1 - 0.36 * lead * (1 - colours[choices]))
    grid = [np.linspace(start, end, len(choices)) for start, end in plane.extent]
    for k in np.unique(choices)[1:]:  # the first class's border is among those of the others
        margin = probabilities[..., k] - np.delete(probabilities, k, -1).max(-1)
        axes.contour(*grid, margin, [0], colors=INK, linewidths=0.8)
    axes.scatter(plane.points[0], plane.points[1], 15, colours[labels], edgecolors="white", linewidths=0.4)
    return list(zip(classes, PALETTE, strict=False)) if len(classes) <= len(PALETTE) else []


@chart(*SQUARE)
def _disagreement(axes: Axes, plane: _Plane, shares: Array) -> Legend:
    most = max(shares.max(), 0.5)
    _paint(axes, plane, LinearSegmentedColormap.from_list("violets", _VIOLETS)(shares / most))
    axes.plot(*plane.points, "o", color=GREY, markersize=2.4, alpha=0.7)
    return [(f"{most * k / 3:.0%}{' of pairs' * (k == 3)}", _VIOLETS[k]) for k in (1, 2, 3)]


def _paint(axes: Axes, plane: _Plane, pixels: Array) -> None:
    """A pixel's centre is a point of the grid."""
    edges = plane.extent + np.diff(plane.extent) * [-0.5, 0.5] / (len(pixels) - 1)
    axes.imshow(pixels, extent=tuple(edges.flat), origin="lower", aspect="auto", interpolation="bicubic")
    axes.set(xlim=plane.extent[0], ylim=plane.extent[1], xlabel=plane.names[0], ylabel=plane.names[1])
    axes.grid(False)
    axes.spines[:].set_visible(True)
