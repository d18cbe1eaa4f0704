"""What the page of a run shows. A part whose file is absent, as after a divergence, is left out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from lockstep.core.errors import UserError
from lockstep.report import charts
from lockstep.report.canvas import FLAT, HALF, WIDE, Array, Chart, chart
from lockstep.report.history import Curve, read_curves
from lockstep.report.tables import further_numbers
from lockstep.runs.folder import RunFolder

_SPLITS = ("test", "val", "out_of_bag", "out_of_fold")
_SCORES = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "f1": "F1",
    "custom": "custom metric",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "loss": "loss",
    "perplexity": "perplexity",
    "calibration_error": "calibration error",
    "disagreement": "disagreement",
}
_CURVES = {"loss": "Loss", "accuracy": "Accuracy", "auc": "AUC", "f1": "F1", "custom": "Custom metric", "rmse": "RMSE"}
_SMALL_CURVES = {"lr": "Learning rate", "grad_norm": "Gradient norm", "loss_scale": "Loss scale"}
_TABLE_CLASSES = 16  # with more, the confusion matrix is a picture
_CONFUSIONS = 10
_SPARK_POINTS = 50
_DB_SPAN = 10.0  # the least that a sparkline of decibels covers, so that a steady layer looks steady


def contents(folder: Path) -> dict[str, Any]:
    run = RunFolder(folder)
    config = run.config()
    summary = run.current_summary()
    curves = read_curves(folder / "metrics.jsonl")
    if not config or not summary:
        raise UserError(f"{folder} has no summary.json to report on. Run the training command again.")
    data_info = run.data_info() or {}
    file = folder / "exhibits.safetensors"
    exhibits = load_file(file) if data_info and "test" in summary and file.exists() else {}
    further = {key: key for key in further_numbers(summary.get("test", {}))}
    return {
        "config": config,
        "config_text": (folder / "config.yaml").read_text(encoding="utf-8-sig").partition("\n")[2],
        "summary": summary,
        "splits": {name.replace("_", " "): summary[name] for name in _SPLITS if summary.get(name, {}).get("count")},
        "scores": {key: title for key, title in _SCORES.items() if key in summary.get("test", {})} | further,
        "curves": _curves(curves, _CURVES | further, HALF),
        "small_curves": _curves(curves, _SMALL_CURVES, FLAT),
        "members": _members(summary),
        "trust_ratios": _trust_ratios(curves),
        "rerouted": _rerouted(curves),
        "fp8": _fp8_health(curves),
        **(_classification(exhibits, data_info) if "confusion" in exhibits else {}),
        **(_regression(exhibits, data_info["target"]) if exhibits and data_info["target"] else {}),
    }


def _curves(curves: Mapping[str, Curve], titles: Mapping[str, str], size: tuple[float, float]) -> dict[str, Chart]:
    """A chart for each metric that was measured more than once."""
    shown = {}
    for metric in titles:
        splits = {split: curve for split in ("train", "val", "test") if (curve := curves.get(f"{split}/{metric}"))}
        if any(len(curve.steps) > 1 for curve in splits.values()):
            shown[metric] = splits
    draw = chart(*(size if len(shown) > 1 else WIDE))(charts.curves)
    return {titles[metric]: draw(metric, splits) for metric, splits in shown.items()}


def _members(summary: Mapping[str, Any]) -> dict[str, Chart]:
    """How each score is spread over the members, beside the ensemble's."""
    found = {}
    for key, title in (_CURVES | {"perplexity": "Perplexity"}).items():
        values = [value for m in summary.get("members", []) if (value := m.get("test", {}).get(key)) is not None]
        if values and (together := summary["test"].get(key)) is not None:
            found[title] = charts.histogram(values, ("the ensemble", together), f"test {_SCORES[key]}", "members")
    return found


def _classification(exhibits: Mapping[str, Array], data_info: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **_classes(exhibits["confusion"], data_info["classes"]),
        **charts.maps(exhibits, data_info),
        "sample": charts.gallery(exhibits, "sample", data_info),
        "worst": charts.gallery(exhibits, "worst", data_info),
        "reliability": charts.reliability(exhibits["calibration"]),
        "confidence": charts.confidence(exhibits["calibration"]),
    }


def _classes(confusion: Array, names: Sequence[str]) -> dict[str, Any]:
    true, predicted, count = confusion.T
    totals, hits = (np.bincount(true, n, len(names)).astype(int).tolist() for n in (count, count * (true == predicted)))
    rows: list[dict[str, Any]] = [
        {"name": name, "count": total, "accuracy": hit / total if total else None}
        for name, total, hit in zip(names, totals, hits, strict=True)
    ]
    if len(names) <= _TABLE_CLASSES:
        matrix = np.zeros((len(names), len(names)), int)
        matrix[true, predicted] = count
        return {"classes": rows, "matrix": matrix.tolist()}
    mistakes = sorted(confusion[true != predicted].tolist(), key=lambda pair: -pair[2])[:_CONFUSIONS]
    return {
        "classes": sorted(rows, key=lambda row: row["accuracy"] if row["count"] else 2),
        "heat_map": charts.heat_map(confusion, len(names)),
        "confusions": [(names[row], names[column], n, n / totals[row]) for row, column, n in mistakes],
    }


def _regression(exhibits: Mapping[str, Array], target: Mapping[str, Any]) -> dict[str, Chart]:
    pairs = np.stack([exhibits["sample/label"], exhibits["sample/prediction"]]).astype(float)
    true, predicted = pairs * target["std"] + target["mean"]
    return {
        "predicted": charts.predicted_against_true(true, predicted, target["name"]),
        "errors": charts.histogram(predicted - true, ("no error", 0), "predicted minus true", "samples"),
    }


def _trust_ratios(curves: Mapping[str, Curve]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "spark": _spark(np.log(ratios.clip(min=1e-30)), span=1.0),
            "least": ratios.min(),
            "greatest": ratios.max(),
            **{key: values[-1] for key, values in readings.items()},
        }
        for name, readings in _by_owner(curves, "lamb/").items()
        if (ratios := readings.get("trust_ratio")) is not None
    ]


def _fp8_health(curves: Mapping[str, Curve]) -> dict[str, dict[str, dict[str, Any]]]:
    """By layer and role: the course and the median of the signal-to-noise ratio, and the mean of other readings."""
    layers: dict[str, dict[str, dict[str, Any]]] = {}
    for owner, readings in _by_owner(curves, "fp8/").items():
        layer, _, role = owner.rpartition("/")
        health: dict[str, Any] = {key: values.mean() for key, values in readings.items()}
        if "snr_db" in readings:
            health |= {"snr_db": np.median(readings["snr_db"]), "spark": _spark(readings["snr_db"], _DB_SPAN)}
        layers.setdefault(layer, {})[role] = health
    return layers


def _rerouted(curves: Mapping[str, Curve]) -> list[dict[str, Any]]:
    found = {name.partition("/")[2]: curve.values for name, curve in curves.items() if name.startswith("rerouted/")}
    return [
        {"name": router, "spark": _spark(shares, span=0.1), "mean": shares.mean(), "last": shares[-1]}
        for router, shares in found.items()
    ]


def _by_owner(curves: Mapping[str, Curve], prefix: str) -> dict[str, dict[str, Array]]:
    owners: dict[str, dict[str, Array]] = {}
    for name, curve in curves.items():
        if name.startswith(prefix):
            owner, _, reading = name.removeprefix(prefix).rpartition("/")
            owners.setdefault(owner, {})[reading] = curve.values
    return owners


def _spark(values: Array, span: float) -> str:
    """The points of a line in a box of 100 by 20, whose height stands for at least `span`."""
    values = np.interp(np.linspace(0, len(values) - 1, _SPARK_POINTS), np.arange(len(values)), values)
    heights = 10 - 20 * (values - (values.min() + values.max()) / 2) / max(np.ptp(values), span)
    return " ".join(f"{100 * k / (_SPARK_POINTS - 1):.0f},{height:.1f}" for k, height in enumerate(heights.tolist()))
