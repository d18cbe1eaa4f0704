"""Scores as they stand in summary.json and metrics.jsonl."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.tasks.task import Scores


def brief(scores: Mapping[str, Scores]) -> dict[str, float]:
    return {f"{split}/{key}": value for split, of in scores.items() for key, value in of.headline.items()}


def in_full(scores: Scores) -> dict[str, Any]:
    return scores.vote | {f"member_{key}": _spread(each) for key, each in scores.members.items() if len(each) > 1}


def members(seeds: Sequence[int], faults: Mapping[int, str], scores: Mapping[str, Scores]) -> list[dict[str, Any]]:
    def one(k: int) -> dict[str, Any]:
        if k in faults:
            return {"status": "diverged", "error": faults[k]}
        own = {split: {key: each[k] for key, each in of.members.items()} for split, of in scores.items()}
        return {"status": "finished", **own}

    return [{"seed": seed, **one(k)} for k, seed in enumerate(seeds)]


def _spread(values: list[float]) -> dict[str, float]:
    counted = np.array([value for value in values if not math.isnan(value)] or [math.nan])
    return {"mean": float(counted.mean()), "std": float(counted.std(ddof=1)) if len(counted) > 1 else math.nan}
