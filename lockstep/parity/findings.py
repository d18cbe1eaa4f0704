"""How far one tensor is from another, how far it may be, and the report of many such."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lockstep.report.parity_text import parity_lines

Kind = Literal["loss", "output", "gradient", "update"]
UNCUT = "the uncut batch"  # names the findings that compare a batch in parts with the whole of it
_EXACT_DB = 200.0


class Tolerances(NamedTuple):
    """Of the error's norm over the reference's. docs/parity.md says where they come from."""

    output: float
    gradient: float
    update: float = 1e-4  # an update is fp32 in every precision
    by_layer: bool = True  # whether a vector's gradient may be judged by the size of its layer's


TOLERANCES = {
    "fp32": Tolerances(1e-4, 1e-4, by_layer=False),
    **dict.fromkeys(("fp16", "fp16_o2"), Tolerances(0.005, 0.02)),
    "bf16": Tolerances(0.03, 0.1),
    **dict.fromkeys(("fp8", "fp8_current", "fp8_rowwise", "fp8_blockwise", "mxfp8"), Tolerances(0.2, 0.5)),
    **dict.fromkeys(("mxfp4", "nvfp4"), Tolerances(0.7, 0.95)),
}


@dataclass(frozen=True)
class Finding:
    """One tensor at one step. Errors that are not finite are infinite."""

    kind: Kind
    name: str
    step: int
    largest: float
    relative: float
    tolerance: float

    @property
    def db(self) -> float:
        return min(_EXACT_DB, -20 * math.log10(self.relative)) if self.relative else _EXACT_DB

    @property
    def passed(self) -> bool:
        return self.relative <= self.tolerance

    def __str__(self) -> str:
        place = "the loss" if self.kind == "loss" else f"the {self.kind} of {self.name}"
        if self.name == UNCUT:
            place = f"the {self.kind} from the batch in parts, against that from the uncut batch,"
        error = (
            f"is off by {self.relative:.3g}" if math.isfinite(self.relative) else "is not finite, or not of its shape"
        )
        return f"at step {self.step}, {place} {error} (tolerance {self.tolerance:g})"


def measure(actual: Tensor, expected: Tensor, scale: float = 0.0, slack: Tensor | float = 0.0) -> tuple[float, float]:
    """The largest error, and the relative one: beyond each value's `slack`, over a norm that is at least `scale`."""
    actual, expected = (_as_doubles(tensor) for tensor in (actual, expected))
    if actual.shape != expected.shape:
        return math.inf, math.inf
    same = actual == expected  # a mask's infinities are no error
    errors = (actual - expected).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf)
    excess = (errors - slack).clamp(min=0).nan_to_num(math.inf, math.inf).norm().item()
    size = max(expected.nan_to_num(0, 0, 0).norm().item(), scale, 1e-300)
    return errors.max().item() if errors.numel() else 0.0, excess / size


def _as_doubles(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


@dataclass(frozen=True)
class Report:
    """The outcome of a comparison. Printing it gives the conclusion and the worst tensors."""

    findings: tuple[Finding, ...]  # each tensor at its worst step, in the order of execution
    first: Finding | None  # where the two first part: forward through the layers, back again, then the updates
    steps: int
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join(parity_lines(as_json(self)))


def report(findings: Iterable[Finding], steps: int, notes: Sequence[str] = ()) -> Report:
    """`findings` come in the order of execution within a step, and may come again for other members or ranks."""
    worst: dict[tuple[Kind, str], Finding] = {}
    failures = []
    for finding in findings:
        key = finding.kind, finding.name
        worst[key] = max(worst.get(key, finding), finding, key=lambda each: each.relative)
        failures += [] if finding.passed else [finding]
    order = {key: index for index, key in enumerate(worst)}
    first = min(failures, key=lambda each: (each.step, order[each.kind, each.name], -each.relative), default=None)
    return Report(tuple(worst.values()), first, steps, tuple(dict.fromkeys(notes)))


def as_json(of: Report) -> dict[str, Any]:
    def row(finding: Finding) -> dict[str, Any]:
        return asdict(finding) | {"db": finding.db, "passed": finding.passed}

    holds = f"Parity holds for {len(of.findings)} tensors over {of.steps} steps."
    return {
        "passed": of.passed,
        "verdict": f"Parity is broken. First, {of.first}." if of.first else holds,
        "steps": of.steps,
        "notes": list(of.notes),
        "first": of.first and row(of.first),
        "rows": [row(finding) for finding in of.findings],
    }
