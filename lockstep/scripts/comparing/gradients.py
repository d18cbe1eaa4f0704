"""Comparing the gradients that the optimizers are given, and saying how they differ."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from statistics import median
from typing import NamedTuple

import numpy as np

from lockstep.scripts.comparing.findings import FAULT, FP32, SIDES, Finding, by, norm, relative, times
from lockstep.scripts.comparing.noise import Noise
from lockstep.scripts.comparing.pairing import Pairing
from lockstep.scripts.inside.matching import layer_of, name_of
from lockstep.scripts.inside.store import Document
from lockstep.scripts.record import Array, Record

_LEAST_TOLERANCE = 5e-5
_DRIFT = 1e-3  # in later steps, if neither side restarted from the other's weights


class Gradient(NamedTuple):
    sketch: Array
    norm: float
    size: float  # the norm that errors are measured against

    def error(self, other: "Gradient", factor: float = 1.0) -> float:
        return relative(norm(other.sketch / factor - self.sketch), self.size or other.size)

    def factor(self, other: "Gradient") -> float:
        """How many times this the other is. Noise turns a gradient but keeps its length, so lengths are compared."""
        return math.copysign(other.norm / self.norm, np.dot(self.sketch, other.sketch))

    @property
    def is_solid(self) -> bool:
        return self.norm > 0.3 * self.size


def read_gradients(record: Record, number: int, rank: int) -> dict[str, Gradient]:
    """A step's gradients, without those that overflowed. A parameter that has none has zeros.

    A gradient may be zero in theory, like that of a bias before a BatchNorm, and then holds only the rounding of
    its terms. So a vector's error is measured against the largest gradient of its layer, element for element.
    """
    step = record.step(number, rank)
    updates = {key: update for key, update in step["updates"].items() if not update["overflowed"]}
    entries = step["parameters"]
    roots = {key: math.sqrt(entries[key]["size"]) for key in updates}
    means = {key: own["norm"] / roots[key] for key, own in updates.items() if 0 < own.get("norm", 0) < math.inf}
    of_layer: dict[str, float] = defaultdict(float)
    for key, mean in means.items():
        of_layer[layer_of(key)] = max(of_layer[layer_of(key)], mean)
    least = 1e-3 * median(means.values() or [0.0])
    gradients = {}
    for key, update in updates.items():
        mean = max(least, means.get(key, 0), of_layer[layer_of(key)] if len(entries[key]["shape"]) < 2 else 0)
        sketch = record.array(update["sketch"]) if "sketch" in update else np.zeros(1)
        gradients[key] = Gradient(sketch, update.get("norm", 0.0), mean * roots[key])
    return gradients


class Gradients:
    def __init__(self, pairing: Pairing, noise: Noise, restarted: bool) -> None:
        self._pairing, self._noise, self._restarted = pairing, noise, restarted
        self._read = cache(lambda record, step: read_gradients(record, step, pairing.rank))
        self._allowance = cache(self._measure_allowance)
        paired = [key for key in pairing.at(pairing.steps[-1])[0]["parameters"] if key in pairing.parameters]
        # A fault spoils every gradient behind it, so the one that is nearest to the loss comes first.
        self._order = _from_the_loss(paired, pairing.at(1)[0])

    def findings(self, step: int) -> list[Finding]:
        """The most telling comes first."""
        pairs = self._pairs(step)
        found = [self._compare(step, key, *pair) for key, pair in pairs.items()]
        missing = list(self._missing(step))
        if any(finding.differs for finding in found):
            found = self._explained(step, found, pairs)
        elif found and not missing:
            found += self._before_clipping(step, found)
            found += self._scales(step, pairs) if self._pairing.roundoff > FP32 else []
        return missing + found

    def error(self, step: int, key: str) -> float:
        ours, theirs = (self._read(record, step) for record in self._pairing.records)
        return ours[key].error(theirs[partner]) if key in ours and (partner := self._partner(key)) in theirs else 0.0

    def _partner(self, key: str) -> str:
        return self._pairing.parameters[key]

    def _pairs(self, step: int) -> dict[str, tuple[Gradient, Gradient]]:
        ours, theirs = (self._read(record, step) for record in self._pairing.records)
        pairs = {
            key: (ours[key], theirs[self._partner(key)])
            for key in self._order
            if key in ours and self._partner(key) in theirs
        }
        # Of several optimizers, one that steps earlier comes first.
        turns = {key: update["turn"] for key, update in self._pairing.at(step)[0]["updates"].items()}
        fitting = (key for key, (a, b) in pairs.items() if len(a.sketch) == len(b.sketch) or not a.norm * b.norm)
        return {key: pairs[key] for key in sorted(fitting, key=turns.__getitem__)}

    def _missing(self, step: int) -> Iterator[Finding]:
        """Parameters that get a gradient on one side only. One that has it but is not stepped differs in its update."""
        documents = self._pairing.at(step)
        for key in self._order:
            keys = (key, self._partner(key))
            for side, other in ((1, 0), (0, 1)):
                update, entry = (
                    documents[side]["updates"].get(keys[side]),
                    documents[side]["parameters"].get(keys[side]),
                )
                gradient = self._read(self._pairing.records[other], step).get(keys[other])
                has_none = entry and ("sketch" not in update if update else not entry["has_gradient"])
                if has_none and gradient and gradient.is_solid:
                    why = (
                        "It is frozen" if entry["frozen"] else "The loss does not reach it, or it was cleared too early"
                    )
                    yield Finding(
                        step,
                        "gradient",
                        key,
                        f"{self._pairing.label(key)} has no gradient in the {SIDES[side]}, so it is not updated. "
                        f"{why}.",
                    )

    def _compare(self, step: int, key: str, ours: Gradient, theirs: Gradient) -> Finding:
        label = self._pairing.label(key)
        finite = [math.isfinite(gradient.norm) for gradient in (ours, theirs)]
        if not all(finite):
            whose = (
                f"in the {SIDES[finite.index(False)]}" if any(finite) else "on either side, so nothing can be compared"
            )
            return Finding(
                step, "gradient", key, f"The gradient of {label} is not finite {whose}.", undecided=not any(finite)
            )
        error, tolerance = ours.error(theirs), self._floor(step) + self._allowance(key)[0]
        sentence = f"The gradient of {label} differs {by(error)}."
        if ours.norm and not theirs.norm:
            sentence = f"The gradient of {label} is zero in the candidate."
        elif error > tolerance and self._is_multiple(step, key, ours, theirs):
            sentence = f"The gradient of {label} is {times(ours.factor(theirs))} the baseline's."
        return Finding(step, "gradient", key, sentence, error, tolerance, may_be_noise=True)

    def _floor(self, step: int) -> float:
        drift = 0.0 if self._restarted or step == 1 else _DRIFT
        return max(_LEAST_TOLERANCE, 4 * self._pairing.roundoff, drift)

    def _measure_allowance(self, key: str) -> tuple[float, float]:
        """For a gradient's error, and for its length."""
        record = self._pairing.records[self._noise.side]
        own = self._partner(key) if self._noise.side else key

        def changes(rerun: Record, step: int) -> tuple[float, float]:
            before, after = self._read(record, step).get(own), self._read(rerun, step).get(own)
            if not (before and after and before.size):
                return 0.0, 0.0
            return before.error(after), abs(after.norm - before.norm) / before.size

        error, length = (
            self._noise.allowance(lambda rerun, step, which=which: changes(rerun, step)[which], self._pairing.steps)  # type: ignore[misc]
            for which in (0, 1)
        )
        if self._pairing.roundoff == FP32:
            return min(error, FAULT / 2), length
        summing = max(map(_summing_error, self._pairing.at(1), (key, self._partner(key))))
        return error + summing, length + summing

    def _is_multiple(self, step: int, key: str, ours: Gradient, theirs: Gradient, factor: float | None = None) -> bool:
        if not (factor or (ours.norm and theirs.norm)):
            return False
        residue = ours.error(theirs, factor or ours.factor(theirs))
        return residue <= self._floor(step) + self._allowance(key)[0] or residue < 0.1 * min(1, ours.error(theirs))

    def _explained(self, step: int, found: list[Finding], pairs: dict[str, tuple[Gradient, Gradient]]) -> list[Finding]:
        """Look for one cause behind all the differences."""
        first = next(finding for finding in found if finding.differs)
        factor = _common_factor(pairs)
        if not math.isfinite(first.error) or not factor:
            return found
        others = [own for own in found if not self._is_multiple(step, own.key, *pairs[own.key], factor)]
        if not others and abs(factor - 1) > self._floor(step):
            is_exact = max(ours.error(theirs, factor) for ours, theirs in pairs.values()) < 0.01 * abs(factor - 1)
            return [replace(first, sentence=self._about_factor(step, factor), may_be_noise=not is_exact), *found]
        if (side := self._accumulating_side(step, pairs)) is not None:
            sentence = f"The {SIDES[side]}'s gradients still hold those of step {step - 1}. Is zero_grad() missing?"
            return [replace(first, sentence=sentence), *found]
        lengths = [math.hypot(*(pair[side].norm for pair in pairs.values())) for side in (0, 1)]
        if math.isclose(*lengths, rel_tol=1e-5):  # clipping has spread the difference over all of them
            return [*others, *found]
        return found

    def _about_factor(self, step: int, factor: float) -> str:
        sentence = f"Every gradient is {times(factor)} the baseline's."
        documents = self._pairing.at(step)
        ranks = [record.ranks for record in self._pairing.records]
        passes = [
            max((len(site["calls"]) for site in own["passes"][0]["sites"] if site["argument"]), default=1)
            for own in documents
        ]
        for counts, what in ((ranks, "ranks"), (passes, "passes")):
            ratio = counts[1] / counts[0]
            if ratio != 1 and any(math.isclose(factor, guess, rel_tol=0.02) for guess in (ratio, 1 / ratio)):
                how = "added up and not averaged" if (factor > 1) == (ratio > 1) else "averaged twice"
                return f"{sentence} Are those of the {max(counts)} {what} {how}?"
        lengths = [math.hypot(*(update.get("norm", 0) for update in own["updates"].values())) for own in documents]
        return (
            f"{sentence} Their norm is {lengths[1]:.3g}, and the baseline's {lengths[0]:.3g}. Look at how the loss "
            "is scaled, and at clipping."
        )

    def _accumulating_side(self, step: int, pairs: dict[str, tuple[Gradient, Gradient]]) -> int | None:
        """The side whose gradients are a sum of the other's and of the last step's."""
        earlier = self._pairs(step - 1) if step > 1 else {}
        keys = [
            key for key, pair in pairs.items() if key in earlier and all(own.norm for own in (*pair, earlier[key][0]))
        ]
        if not keys:
            return None
        now = [np.concatenate([pairs[key][side].sketch for key in keys]) for side in (0, 1)]
        last = np.concatenate([earlier[key][0].sketch for key in keys])
        if not np.isfinite([*now, last]).all():
            return None
        for side in (1, 0):
            terms = np.stack([now[1 - side], last], axis=1)
            weights = np.linalg.lstsq(terms, now[side], rcond=None)[0]
            if weights.min() > 0.01 and norm(terms @ weights - now[side]) < 0.15 * weights[1] * norm(last):
                return side
        return None

    def _before_clipping(self, step: int, found: list[Finding]) -> Iterator[Finding]:
        """Early gradients are often all clipped to one norm, which hides their scale until they have shrunk."""
        documents = self._pairing.at(step)
        clips = [[clip for clip in own["clips"] if 0 < clip["max_norm"] < math.inf] for own in documents]
        if len(clips[0]) != len(clips[1]) or any(own["overflowed"] for own in documents):
            return
        tolerance = _DRIFT + self._floor(step) + 2 * max(finding.error for finding in found)
        for ours, theirs in zip(*clips, strict=True):
            factor = relative(theirs["norm"], ours["norm"]) or 1.0
            if (error := abs(factor * ours["max_norm"] / theirs["max_norm"] - 1)) <= tolerance:
                continue
            kind, sentence = "gradient", f"Before clipping, every gradient is {times(factor)} the baseline's."
            if abs(factor - 1) <= tolerance:
                limits = f"{theirs['max_norm']:g}, and the baseline to {ours['max_norm']:g}"
                kind, sentence = "hyperparameter", f"The candidate clips its gradients to a norm of {limits}."
            yield Finding(step, kind, found[0].key, sentence, error, tolerance)

    def _scales(self, step: int, pairs: dict[str, tuple[Gradient, Gradient]]) -> Iterator[Finding]:
        """In 16 bits, noise can exceed a fault. But it leaves lengths nearly alone, and averages out over the steps."""
        if not (factor := _common_factor(pairs)):
            return
        record = self._pairing.records[self._noise.side]

        def change(rerun: Record, number: int) -> float:
            before, after = self._read(record, number), self._read(rerun, number)
            return abs(
                (_common_factor({key: (own, after[key]) for key, own in before.items() if key in after}) or 1) - 1
            )

        tolerance = self._floor(step) + self._noise.allowance(change, self._pairing.steps)
        first = next(iter(pairs))
        if abs(factor - 1) > tolerance:
            yield Finding(step, "gradient", first, self._about_factor(step, factor), abs(factor - 1), tolerance, True)
        elif tolerance > 2 * FAULT:
            sentence = (
                "Rounding alone moves these gradients so far that a fault would not show. Compare the two in fp32."
            )
            yield Finding(step, "gradient", first, sentence, undecided=True)
        if step == 1:
            yield from self._lasting_scales()

    def _lasting_scales(self) -> Iterator[Finding]:
        factors: dict[str, dict[int, float]] = defaultdict(dict)
        for step in self._pairing.steps:
            for key, (ours, theirs) in self._pairs(step).items():
                if ours.is_solid and len(ours.sketch) >= 8 and math.isfinite(theirs.norm):
                    factors[key][step] = theirs.norm / ours.norm
        for key, by_step in factors.items():
            factor, least = median(by_step.values()), min(abs(own - 1) for own in by_step.values())
            tolerance = self._floor(1) + self._allowance(key)[1] / math.sqrt(len(by_step))
            is_one_sided = len({own > 1 for own in by_step.values()}) == 1
            if len(by_step) > 2 and is_one_sided and abs(factor - 1) > tolerance and least > tolerance / 2:
                sentence = (
                    f"In every step, the gradient of {self._pairing.label(key)} is about {times(factor)} the "
                    "baseline's."
                )
                yield Finding(min(by_step), "gradient", key, sentence, abs(factor - 1), tolerance, may_be_noise=True)


def _outputs(step: Document) -> dict[str, Document]:
    sites = (site for passes in reversed(step["passes"]) for site in passes["sites"])
    return {site["module"]: site for site in sites if not site["argument"]}


def _from_the_loss(keys: list[str], step: Document) -> list[str]:
    """Parameters in the order of the backward pass. A container's own, such as a class token, count from its start."""
    starts: dict[str, float] = {}
    for layer, site in _outputs(step).items():
        for holder in _holders(layer):
            starts[holder] = min(site["calls"][0]["order"], starts.get(holder, math.inf))
    places = {
        layer: (next((starts[holder] for holder in _holders(layer) if holder in starts), 0), index)
        for index, layer in enumerate(map(layer_of, keys))
    }
    return sorted(keys, key=lambda key: places[layer_of(key)], reverse=True)


def _holders(layer: str) -> Iterator[str]:
    """A layer, and the modules around it up to the model."""
    yield layer
    while name_of(layer):
        yield (layer := layer_of(layer))


def _summing_error(step: Document, key: str) -> float:
    """torch's LayerNorm on a CPU adds up its rows' gradients in their own type. A rerun repeats much of that error."""
    site = _outputs(step).get(layer_of(key))
    if not site or "LayerNorm" not in step["modules"][layer_of(key)]["type"] or key not in step["parameters"]:
        return 0.0
    return 2 * site["roundoff"] * math.sqrt(site["calls"][0]["size"] / step["parameters"][key]["size"])


def _common_factor(pairs: dict[str, tuple[Gradient, Gradient]]) -> float | None:
    factors = [
        ours.factor(theirs)
        for ours, theirs in pairs.values()
        if ours.is_solid and math.isfinite(theirs.norm) and theirs.norm
    ]
    return median(factors) if factors else None
