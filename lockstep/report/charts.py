"""What the page of a run draws: its charts, the maps of a classifier of two inputs, and pictures of its samples."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba_array
from PIL import Image

from lockstep.report.canvas import (
    BLUE,
    GREEN,
    GREY,
    HALF,
    INK,
    ORANGE,
    PALETTE,
    SQUARE,
    Array,
    Chart,
    Legend,
    as_scores,
    chart,
    in_percent,
    in_whole_numbers,
    label,
)
from lockstep.report.history import Curve

_SPLITS = {"train": BLUE, "val": GREEN, "test": ORANGE}
_BUCKETS = 300
_VIOLETS = ("#ffffff", "#d9c8f5", "#9a6fe0", "#4d2596")
_HIT, _MISS = np.array([47, 111, 222]), np.array([214, 64, 78])
_LARGEST = 500  # pixels a side of the matrix; beyond that, neighbouring classes share one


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
    if metric == "lr":
        axes.set_ylim(0, 1.15 * splits["train"].values.max() or 1)
    else:
        as_scores(axes, metric, np.concatenate([curve.values for curve in splits.values()]))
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


def gallery(exhibits: Mapping[str, Array], name: str, data_info: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The images of `sample` or `worst`, with their normalisation undone and stretched from black to white."""
    if f"{name}/inputs" not in exhibits or (inputs := exhibits[f"{name}/inputs"]).ndim != 4 or not len(inputs):
        return []
    mean, std = (np.array(data_info[key])[: inputs.shape[1]] for key in ("mean", "std"))
    images = np.nan_to_num(np.moveaxis(inputs, 1, -1)) * std + mean
    images = 255 * (images - images.min()) / (np.ptp(images) or 1)
    verdicts = (exhibits[f"{name}/{key}"].tolist() for key in ("label", "prediction", "confidence"))
    return [
        {
            "url": _url(image),
            "true": data_info["classes"][true],
            "predicted": data_info["classes"][predicted],
            "confidence": p,
        }
        for image, true, predicted, p in zip(images, *verdicts, strict=True)
    ]


def heat_map(confusion: Array, classes: int) -> str:
    side = min(classes, _LARGEST)
    counts = np.zeros((side, side))
    np.add.at(counts, tuple(confusion[:, :2].T * side // classes), confusion[:, 2])
    shades = np.sqrt(counts / counts.sum(1, keepdims=True).clip(min=1))[..., None]
    return _url(255 + shades * (np.where(np.eye(side)[..., None], _HIT, _MISS) - 255))


def _url(pixels: Array) -> str:
    """`pixels` are shaped [height, width, 1 or 3], from 0 to 255."""
    levels = pixels.round().astype(np.uint8)
    png = io.BytesIO()
    Image.fromarray(levels if levels.shape[-1] == 3 else levels[..., 0]).save(png, "png")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
