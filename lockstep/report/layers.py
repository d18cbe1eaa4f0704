"""The readings that a run logs for each layer, as the rows of a page's tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep.report.canvas import Array
from lockstep.report.history import Curve

_SPARK_POINTS = 50
_DB_SPAN = 10.0  # the least that a sparkline of decibels covers, so that a steady layer looks steady


def trust_ratios(curves: Mapping[str, Curve]) -> list[dict[str, Any]]:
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


def fp8_health(curves: Mapping[str, Curve]) -> dict[str, dict[str, dict[str, Any]]]:
    """By layer and role: the course and the median of the signal-to-noise ratio, and the mean of other readings."""
    layers: dict[str, dict[str, dict[str, Any]]] = {}
    for owner, readings in _by_owner(curves, "fp8/").items():
        layer, _, role = owner.rpartition("/")
        health: dict[str, Any] = {key: values.mean() for key, values in readings.items()}
        if "snr_db" in readings:
            health |= {"snr_db": np.median(readings["snr_db"]), "spark": _spark(readings["snr_db"], _DB_SPAN)}
        layers.setdefault(layer, {})[role] = health
    return layers


def rerouted(curves: Mapping[str, Curve]) -> list[dict[str, Any]]:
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
