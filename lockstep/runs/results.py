"""Scores as they stand in summary.json and metrics.jsonl."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.objective import Scores


def brief(scores: Mapping[str, Scores]) -> dict[str, float]:
    return {f"{split}/{key}": getattr(of, key) for split, of in scores.items() for key in ("loss", "accuracy")}


def in_full(scores: Scores) -> dict[str, Any]:
    keys = ("count", "loss", "accuracy", "calibration_error", "per_class")
    result = {key: getattr(scores, key) for key in keys}
    if len(scores.member_loss) > 1:
        result["disagreement"] = scores.disagreement
        result["member_loss"], result["member_accuracy"] = _spread(scores.member_loss), _spread(scores.member_accuracy)
    return result


def members(seeds: Sequence[int], faults: Mapping[int, str], scores: Mapping[str, Scores]) -> list[dict[str, Any]]:
    def one(k: int) -> dict[str, Any]:
        if k in faults:
            return {"status": "diverged", "error": faults[k]}
        own = {split: {"loss": of.member_loss[k], "accuracy": of.member_accuracy[k]} for split, of in scores.items()}
        return {"status": "finished", **own}

    return [{"seed": seed, **one(k)} for k, seed in enumerate(seeds)]


def _spread(values: list[float]) -> dict[str, float]:
    counted = np.array([value for value in values if not math.isnan(value)] or [math.nan])
    return {"mean": float(counted.mean()), "std": float(counted.std(ddof=1)) if len(counted) > 1 else math.nan}
