"""Which parameter of one script is which of another. Where a refactoring changed names, initial values tell."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

Parameters = dict[str, dict[str, Any]]  # a step's, by key: the model's number, a slash, and the parameter's name


def match_parameters(ours: Parameters, theirs: Parameters) -> dict[str, str]:
    """Map our keys to theirs. Parameters that start alike are paired first, and what is left by name and by shape."""
    pairs: dict[str, str] = {}
    groups = _starting_alike(ours, theirs)
    for left, right in groups:
        if set(left) == set(right):
            pairs.update({key: key for key in left})
        elif len(left) == len(right) == 1:
            pairs[left[0]] = right[0]

    def pair(
        left: list[str], right: list[str], ours_by: Callable[[str], Hashable], by: Callable[[str], Hashable]
    ) -> None:
        """Pair the unpaired keys that these functions give the same value, in their order."""
        taken, waiting = set(pairs.values()), defaultdict(list)
        for key in right:
            if key not in taken:
                waiting[by(key)].append(key)
        for key in left:
            if key not in pairs and waiting[ours_by(key)]:
                pairs[key] = waiting[ours_by(key)].pop(0)

    # Zeros and ones are everywhere. A bias goes with its layer's weight, and a norm by its place among the others.
    layers = {layer_of(key): layer_of(partner) for key, partner in pairs.items()}
    for left, right in groups:
        if not pairs.keys() >= set(left):
            pair(left, right, lambda key: layers.get(layer_of(key)), layer_of)
            called = all("called" in ours[key] for key in left) == all("called" in theirs[key] for key in right)
            pair(_in_order(left, ours, called), _in_order(right, theirs, called), _attribute, _attribute)
            pair(left, right, lambda _: 0, lambda _: 0)
    left, right = ([key for key, entry in side.items() if is_used(entry)] for side in (ours, theirs))
    pair(left, right, name_of, name_of)
    pair(left, right, lambda key: tuple(ours[key]["shape"]), lambda key: tuple(theirs[key]["shape"]))
    return pairs


def is_used(entry: dict[str, Any]) -> bool:
    """Whether a parameter takes part in the training, unlike one of a model that is only kept."""
    return entry["model_trains"] or "called" in entry


def name_of(key: str) -> str:
    return key.partition("/")[2]


def layer_of(key: str) -> str:
    model, _, name = key.partition("/")
    return f"{model}/{name.rpartition('.')[0]}"


def _attribute(key: str) -> str:
    return name_of(key).rpartition(".")[2]


def _in_order(keys: list[str], side: Parameters, by_call: bool) -> list[str]:
    """In the order of their layers' calls, or else of the model. A trained one goes before its copies."""
    return sorted(
        keys, key=lambda key: (not side[key]["optimized"], side[key].get("called", math.inf) if by_call else 0)
    )


def _starting_alike(ours: Parameters, theirs: Parameters) -> list[tuple[list[str], list[str]]]:
    by_size: dict[int, list[tuple[list[float], tuple[list[str], list[str]]]]] = defaultdict(list)
    for side, parameters in enumerate((ours, theirs)):
        for key, entry in parameters.items():
            known = by_size[entry["size"]]
            group = next((group for start, group in known if _is_near(start, entry["start"])), None)
            if group is None:
                known.append((entry["start"], group := ([], [])))
            group[side].append(key)
    return [group for known in by_size.values() for _, group in known]


def _is_near(ours: list[float], theirs: list[float]) -> bool:
    """Near enough for one to be the other in 16 bits."""
    return math.dist(ours, theirs) <= 0.01 * math.hypot(*ours)
