"""Comparing the batch and the layers' outputs, to find where a difference in the gradients began.

They may well differ in the same training, as when a batch is padded further or the softmax moves into the loss. So in
fp32 they only locate what the gradients have shown.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise

import numpy as np

from lockstep.scripts.comparing.findings import FP32, SIDES, Finding, by, norm, relative, times
from lockstep.scripts.comparing.noise import Noise
from lockstep.scripts.comparing.pairing import Pairing
from lockstep.scripts.inside.store import BATCH, Document
from lockstep.scripts.record import Array, Record

_SUM, _ABSOLUTE, _SQUARED = 0, 1, 2
_PROJECTIONS, _ABSOLUTE_PROJECTIONS, _HISTOGRAM = slice(3, 34), slice(34, 65), slice(65, None)

OTHER_MASKS = (
    "The two sides drew different random numbers{where}, so their dropout masks differ. torch.compile, accumulation, "
    "ranks and another seed all have that effect. {fix}"
)
OTHER_SAMPLES = (
    "The batch differs, after one side has drawn more random numbers than the other, as a further evaluation does. "
    "Draw the samples and their augmentation from a torch.Generator of their own, or put the further draws in "
    "torch.random.fork_rng(). If there should be no further draws, look at the shuffling and the augmentation."
)
_LOOK_AT_SAMPLES = " Look at the order of the samples, their augmentation, and the seeds of both."


@dataclass
class Sums:
    """What `digests.features` gives, added over some calls."""

    values: Array
    rows: int
    size: int

    def __add__(self, other: "Sums") -> "Sums":
        shared = min(len(self.values), len(other.values))
        return Sums(self.values[:shared] + other.values[:shared], self.rows + other.rows, self.size + other.size)

    @property
    def spread(self) -> float:
        return math.sqrt(max(0, self.values[_SQUARED] / self.size - (self.values[_SUM] / self.size) ** 2))

    def error(self, other: "Sums", by_row: bool) -> float:
        """Means are compared, since what does not depend on the batch is computed once for each of its parts."""
        ours, theirs = self.values[:65], other.values[:65] * self.size / other.size
        spread = math.sqrt(ours[_SQUARED])
        parts = [(_PROJECTIONS, spread), (_ABSOLUTE_PROJECTIONS, 0.0)] if by_row else [(slice(1), ours[_ABSOLUTE])]
        parts.append((slice(_ABSOLUTE, _ABSOLUTE + 1), 0.0))
        return max(relative(norm(ours[at] - theirs[at]), max(norm(ours[at]), least)) for at, least in parts)


@dataclass
class Site:
    """A model's argument or a layer's output, over a step's calls on all ranks."""

    module: str | None
    argument: str | None
    after: str | None
    widths: set[int] = field(default_factory=set)
    calls: list[Sums] = field(default_factory=list)
    notes: list[Document] = field(default_factory=list)  # the first rank's, about each call

    @property
    def is_loaded(self) -> bool:
        """Whether this is what a DataLoader gave, which the script may have changed before the model got it."""
        return self.argument is not None and self.argument.partition(".")[0] == BATCH

    @property
    def total(self) -> Sums:
        return sum(self.calls[1:], self.calls[0])

    def error(self, other: "Site") -> float | None:
        """None if their shapes do not let them be compared."""
        if self.widths == other.widths or self.total.size == other.total.size:
            return self.total.error(other.total, by_row=self.widths == other.widths)
        return None

    def is_padded_otherwise(self, other: "Site") -> bool:
        ours, theirs = self.total, other.total
        if ours.rows != theirs.rows or ours.size == theirs.size or len(ours.values) != len(theirs.values):
            return False
        if len(ours.values[_HISTOGRAM]):
            return bool(np.count_nonzero(ours.values[_HISTOGRAM] != theirs.values[_HISTOGRAM]) <= 1)
        return bool(np.allclose(ours.values[1:3], theirs.values[1:3], rtol=1e-5))


def read_sites(record: Record, step: int) -> dict[tuple[str | None, str | None], Site]:
    sites: dict[tuple[str | None, str | None], Site] = {}
    for rank in range(record.ranks):
        made: dict[tuple[str | None, str | None], int] = {}
        for entry in (entry for passes in record.step(step, rank)["passes"] for entry in passes["sites"]):
            key = (entry["module"], entry["argument"])
            site = sites.setdefault(key, Site(*key, entry["after"]))
            site.widths.update(entry["widths"])
            for call in entry["calls"]:
                sums = Sums(record.array(call["sums"]), call["rows"], call["size"])
                index = made[key] = made.get(key, -1) + 1
                if index < len(site.calls):
                    site.calls[index] += sums
                else:
                    site.calls.append(sums)
                    site.notes.append(call)
    return sites


@dataclass
class _Compared:
    finding: Finding
    ours: Site
    theirs: Site
    call: int  # the first that differs, or the last

    @property
    def order(self) -> int:
        return self.ours.notes[self.call]["order"]


class Activations:
    def __init__(self, pairing: Pairing, noise: Noise, restarted: bool) -> None:
        self._pairing, self._noise, self._restarted = pairing, noise, restarted
        self._read = cache(read_sites)
        self._compared = cache(self._compare_all)
        self._layers = {key for key, module in pairing.at(1)[0]["modules"].items() if module["parameters"]}

    def findings(self, step: int, gradients_differ: bool) -> list[Finding]:
        """In the order of the pass, and without the differences that make none to the training."""
        compared = self._compared(step)
        layers = [own for own in compared if not own.ours.argument and own.ours.module in self._layers]
        # Gradients in 16 bits are noisy enough to hide what the last layer's output shows.
        shows = gradients_differ or (self._pairing.roundoff > FP32 and layers and layers[-1].finding.differs)
        settings = {finding.key: finding for finding in self._settings(step, gradients_differ)}
        found = []
        for own in compared:
            if not own.ours.argument and own.finding.key in settings:
                found.append(settings.pop(own.finding.key))
            elif not own.finding.differs:
                found.append(own.finding)
            elif shows and not self._is_undone(own, compared, layers):
                found.append(self._unless_random(own))
        if gradients_differ and not settings and not any(finding.differs for finding in found):
            found += self._other_labels(step)
        inputs = [finding for finding in found[:1] if finding.kind == "input"]
        return [*inputs, *settings.values(), *found[len(inputs) :]]

    def other_masks(self, step: int) -> str | None:
        """If random numbers that no compared output has seen may have moved the gradients, a sentence that says so."""
        if any(own.ours.notes[own.call]["drew"] for own in self._compared(step) if not own.ours.argument):
            return None
        ours, theirs = (
            [(own["drew"], own["random_state"]) for own in side["passes"]] for side in self._pairing.at(step)
        )
        both_drew = all(any(drew for drew, _ in side) for side in (ours, theirs))
        return self._about_masks("") if both_drew and (ours != theirs or not self._run_alike()) else None

    def outputs_agree(self, step: int) -> bool:
        outputs = [own.finding for own in self._compared(step) if not own.ours.argument]
        return bool(outputs) and not any(finding.differs for finding in outputs)

    def _other_labels(self, step: int) -> list[Finding]:
        """A difference in a part of the batch that the model is not given. Its first part shows that they line up."""
        ours, theirs = self._sites(step, loaded=True)
        compared = [self._compare_input(step, site, theirs, site is ours[0]) for site in ours]
        if not compared or not compared[0] or compared[0].finding.differs:
            return []
        return [own.finding for own in compared if own and own.finding.differs]

    def _sites(self, step: int, loaded: bool) -> list[list[Site]]:
        sides = (self._read(record, step).values() for record in self._pairing.records)
        return [[site for site in side if site.is_loaded == loaded] for side in sides]

    def _compare_all(self, step: int) -> list[_Compared]:
        ours, theirs = self._sites(step, loaded=False)
        arguments = [[site for site in side if site.argument] for side in (ours, theirs)]
        if any(site.is_padded_otherwise(other) for site in arguments[0][:1] for other in arguments[1]):
            return []
        compared = [self._compare_input(step, site, arguments[1], site is arguments[0][0]) for site in arguments[0]]
        outputs = {site.module: site for site in theirs if not site.argument}
        compared += [self._compare_output(step, site, outputs) for site in ours if not site.argument]
        ordered = sorted(filter(None, compared), key=lambda own: own.order)
        for before, own in pairwise(ordered):
            own.finding = self._after(before.finding, own)
        return ordered

    def _after(self, before: Finding, own: _Compared) -> Finding:
        """A function such as `F.relu` has no output of its own here, so a fault in it shows at the next layer."""
        finding = own.finding
        begins_here = before.kind == finding.kind == "output" and finding.sentence and not before.differs
        if not begins_here or self._about_module(finding.step, own.ours, own.theirs):
            return finding
        where = f"That of {self._pairing.label(before.key)} still agrees, so look at what is computed after it."
        return replace(finding, sentence=f"{finding.sentence} {where}")

    def _compare_input(self, step: int, site: Site, inputs: list[Site], is_first: bool) -> _Compared | None:
        """It may be passed in another place, or by name."""
        nearest = self._nearest(step, site, inputs)
        if nearest and not nearest.finding.differs:
            return nearest
        modules = self._pairing.modules.get(site.module or "", [None])
        same_place = [own for own in inputs if own.module in modules and own.argument == site.argument]
        partner = next(iter(same_place or (inputs if is_first else [])), None)
        return self._compare(step, site, partner) if partner else None

    def _compare_output(self, step: int, site: Site, outputs: dict[str | None, Site]) -> _Compared | None:
        """A layer without parameters is known by the layer that it follows."""
        if site.module in self._pairing.modules:
            return self._nearest(
                step, site, [outputs[key] for key in self._pairing.modules[site.module] if key in outputs]
            )
        before = self._pairing.modules.get(site.after, []) if site.after else [None]
        paired = {key for keys in self._pairing.modules.values() for key in keys}
        return self._nearest(
            step, site, [own for key, own in outputs.items() if own.after in before and key not in paired]
        )

    def _nearest(self, step: int, site: Site, options: list[Site]) -> _Compared | None:
        errors = [(error, index) for index, own in enumerate(options) if (error := site.error(own)) is not None]
        return self._compare(step, site, options[min(errors)[1]]) if errors else None

    def _compare(self, step: int, ours: Site, theirs: Site) -> _Compared:
        error = math.inf if (measured := ours.error(theirs)) is None else measured
        is_exact = len(ours.total.values[_HISTOGRAM]) > 0
        probed = (ours, theirs)[self._noise.side]

        def change(rerun: Record, number: int) -> float:
            key = (probed.module, probed.argument)
            before = self._read(self._pairing.records[self._noise.side], number).get(key)
            after = self._read(rerun, number).get(key)
            return (before and after and before.error(after)) or 0.0

        floor = max(1e-5, 2 * self._pairing.roundoff, 0.0 if self._restarted or step == 1 else 1e-3)
        tolerance = 1e-6 if is_exact else floor + self._noise.allowance(change, self._pairing.steps)
        call = len(ours.calls) - 1
        if len(ours.calls) == len(theirs.calls) and error > tolerance:
            errors = (a.error(b, ours.widths == theirs.widths) for a, b in zip(ours.calls, theirs.calls, strict=True))
            call = next((index for index, own in enumerate(errors) if own > tolerance), call)
        kind = "input" if ours.argument else "output"
        sentence = self._describe(step, ours, theirs, error) if error > tolerance else ""
        finding = Finding(step, kind, ours.module or "/the loss", sentence, error, tolerance, may_be_noise=not is_exact)
        return _Compared(finding, ours, theirs, call)

    def _describe(self, step: int, ours: Site, theirs: Site, error: float) -> str:
        label = self._pairing.label(ours.module or "/the loss")
        a, b = ours.total, theirs.total
        factor = relative(b.values[_ABSOLUTE] / b.size, a.values[_ABSOLUTE] / a.size)
        is_multiple = 0 < factor < math.inf and a.error(replace(b, values=b.values / factor), True) < 0.05 * min(
            1, error
        )
        if not ours.argument:
            how = f"is {times(factor)} the baseline's" if is_multiple else f"differs {by(error)}"
            return f"The output of {label} {how}.{self._about_module(step, ours, theirs)}"
        subject = f"The batch differs: argument {ours.argument} of {label}"
        if ours.is_loaded:
            subject = f"The batch differs: the DataLoader's item {ours.argument.partition('.')[2]}"
        if a.rows != b.rows:
            return (
                f"{subject} has {b.rows:,} rows in this step, over all passes and ranks, and the baseline's {a.rows:,}."
            )
        if a.size != b.size:
            return f"{subject} has {b.size:,} elements, and the baseline's {a.size:,}."
        if is_multiple:
            return f"{subject} is {times(factor)} the baseline's."
        if not len(a.values[_HISTOGRAM]) and not math.isclose(a.spread, b.spread, rel_tol=0.25):
            return f"{subject} has a standard deviation of {b.spread:.3g}, and the baseline's {a.spread:.3g}."
        return f"{subject} holds other values.{self._about_repeats(step, ours, theirs)}"

    def _about_module(self, step: int, ours: Site, theirs: Site) -> str:
        kinds = [
            side["modules"][site.module]["type"]
            for side, site in zip(self._pairing.at(step), (ours, theirs), strict=True)
        ]
        if kinds[0] != kinds[1]:
            return f" It is a {kinds[0]} in the baseline, and a {kinds[1]} in the candidate."
        if "BatchNorm" in kinds[0] and ours.notes[0]["rows"] != theirs.notes[0]["rows"]:
            return (
                f" It takes its statistics over {theirs.notes[0]['rows']} samples, and the baseline's over "
                f"{ours.notes[0]['rows']}."
            )
        if any(record.compiled for record in self._pairing.records):
            return " The layers inside compiled code cannot be seen. To find which it is, set TORCH_COMPILE_DISABLE=1."
        return ""

    def _about_repeats(self, step: int, *sites: Site) -> str:
        for side, record, site in zip(SIDES, self._pairing.records, sites, strict=True):
            key = (site.module, site.argument)
            firsts = [
                next(
                    (
                        own["calls"][0]["sums"]
                        for own in record.step(step, rank)["passes"][0]["sites"]
                        if own["argument"]
                    ),
                    rank,
                )
                for rank in range(record.ranks)
            ]
            if len(set(firsts)) < len(firsts):
                return f" The {side}'s ranks all have the same samples."
            for earlier in range(1, step):
                if key in self._read(record, earlier) and site.error(self._read(record, earlier)[key]) == 0:
                    return f" The {side}'s is the same as in step {earlier}."
        return _LOOK_AT_SAMPLES

    def _is_undone(self, own: _Compared, compared: list[_Compared], layers: list[_Compared]) -> bool:
        """Whether all later layers agree. That says nothing of the labels, which are among the later arguments."""
        later = [layer.finding for layer in layers if layer.order > own.order]
        is_label = own.ours.argument and own is not compared[0]
        return bool(later) and not is_label and not any(finding.differs for finding in later)

    def _unless_random(self, own: _Compared) -> Finding:
        ours, theirs = own.ours.notes[own.call], own.theirs.notes[min(own.call, len(own.theirs.notes) - 1)]
        if own.finding.sentence.endswith(_LOOK_AT_SAMPLES) and self._drew_further(own.finding.step):
            return replace(own.finding, sentence=OTHER_SAMPLES, undecided=True)
        if own.ours.argument or not (ours["drew"] and theirs["drew"]):
            return own.finding
        later = self._pairing.steps[own.finding.step - 1 :]  # the first masks after a new seed do not repeat yet
        if sentence := next(filter(None, map(self._about_repeated_masks, later)), None):
            return replace(own.finding, sentence=sentence, may_be_noise=False)
        is_dropout = "Dropout" in self._pairing.at(own.finding.step)[0]["modules"][own.ours.module]["type"]
        drew_alike = ours["random_state"] == theirs["random_state"] and ours["rows"] == theirs["rows"]
        if drew_alike and self._run_alike() and not is_dropout:
            return own.finding
        where = f" in or before {self._pairing.label(own.finding.key)}"
        return replace(own.finding, sentence=self._about_masks(where), undecided=True, may_be_noise=drew_alike)

    def _drew_further(self, step: int) -> bool:
        """Whether the generators began alike, and have parted by this step although neither was rewound."""
        first, now = self._pairing.draws(1), self._pairing.draws(step)
        if not all((*first, *now)) or any(own["rewound"] for own in now):
            return False
        return first[0]["start"] == first[1]["start"] and now[0]["start"] != now[1]["start"]

    def _about_repeated_masks(self, step: int) -> str | None:
        if not all(now := self._pairing.draws(step)):
            return None
        for earlier in range(1, step):
            repeats = [a["start"] == b.get("start") for a, b in zip(now, self._pairing.draws(earlier), strict=True)]
            if repeats[0] != repeats[1] and now[repeats[1]]["rewound"]:
                return (
                    f"The {SIDES[repeats[1]]} draws the same random numbers in steps {earlier} and {step}, so its "
                    "dropout masks repeat. Is the seed set inside the loop, or by an evaluation?"
                )
        return None

    def _run_alike(self) -> bool:
        baseline, candidate = self._pairing.records
        return (baseline.compiled, baseline.ranks) == (candidate.compiled, candidate.ranks)

    def _about_masks(self, where: str) -> str:
        last = self._pairing.draws(self._pairing.steps[-1])
        if all(last) and last[0]["rewound"] != last[1]["rewound"]:
            side = SIDES[last[1]["rewound"]]
            fix = f"Only the {side} seeds torch again as it trains, which may repeat its masks. If that is meant, add "
            return OTHER_MASKS.format(where=where, fix=f"{fix}dropout=false.")
        if self._pairing.records[0].dropout:
            return OTHER_MASKS.format(where=where, fix="Add dropout=false, which switches dropout off on both sides.")
        return OTHER_MASKS.format(where=where, fix="Dropout is off already, so switch off the model's other noise.")

    def _settings(self, step: int, gradients_differ: bool) -> Iterator[Finding]:
        """Differences that a module's own attributes show, and so also inside compiled code."""
        ours, theirs = self._pairing.at(step)
        baseline = self._pairing.records[0]
        with_buffers = {key.rpartition(".")[0] for key in ours["buffers"]}
        for key, module in ours["modules"].items():
            is_called = baseline.compiled or (key, None) in self._read(baseline, step)
            if not is_called or (partner := self._pairing.namesake(key)) not in theirs["modules"]:
                continue
            a, b = module["settings"], theirs["modules"][partner]["settings"]
            label = self._pairing.label(key)
            names = ["eps", "p", "dropout"] if gradients_differ or not baseline.dropout else ["eps"]
            for name in names:
                if name in a and name in b and not math.isclose(a[name], b[name], rel_tol=1e-6):
                    yield Finding(
                        step, "output", key, f"{label} has {name}={b[name]:g}, and the baseline's {a[name]:g}."
                    )
            tracks = [own.get("track_running_stats") for own in (a, b)]
            if None not in tracks and tracks[0] != tracks[1]:
                sentence = f"{label} keeps no running statistics in the {SIDES[tracks[0]]}."
                yield Finding(step, "buffer", key, sentence)
            has_modes = a.get("p") or a.get("dropout") or ("Norm" in module["type"] and key in with_buffers)
            if "p" in names and has_modes and a["training"] != b["training"]:
                side = int(a["training"])
                yield Finding(
                    step,
                    "output",
                    key,
                    f"{label} is in eval() mode in the {SIDES[side]}, and in train() mode in the {SIDES[1 - side]}.",
                )
