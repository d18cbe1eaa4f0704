"""How far one tensor is from another, how far it may be, and the report of many such."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lockstep.precision.coverage import Coverage
from lockstep.precision.formats import Format
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import GRADIENT, casts_of
from lockstep.report.numerals import decibels
from lockstep.report.parity_text import parity_lines

Kind = Literal["loss", "output", "gradient", "buffer", "update"]
Check = Literal[
    "error",  # against fp32
    "scale",  # of a gradient against fp32's, over all steps
    "recipe",  # the error against the same recipe run plainly
    "matmul",  # a converted layer's, on random operands; listed only if it fails
    "rounding",  # the same, if its error is below the tolerance, so that it cannot have been quantised
]
WHOLE = "the whole model"  # names the finding that nothing in it is quantised
UNCUT = "the uncut batch"  # names the findings that compare a batch in parts with the whole of it


class Tolerances(NamedTuple):
    """The largest allowed norm of an error, over that of the reference."""

    output: float
    gradient: float
    update: float = 1e-4  # an update is fp32 in every precision
    roundoff: float = 0.0  # the unit roundoff of the coarsest format, or 0 in fp32
    scale: float | None = None  # of a gradient's scale, beyond what its noise explains
    recipe_output: float = 0.02  # against the same recipe run plainly
    recipe_gradient: float = 0.02

    def overridden(self, output: float | None, gradient: float | None, update: float | None) -> "Tolerances":
        """A user's tolerance for a kind of tensor holds in every check of that kind."""
        chosen = self
        if output is not None:
            chosen = chosen._replace(output=output, recipe_output=output)
        if gradient is not None:
            chosen = chosen._replace(gradient=gradient, recipe_gradient=gradient, scale=chosen.scale and gradient)
        return chosen if update is None else chosen._replace(update=update)


def tolerances_of(precision: Precision) -> Tolerances:
    """Derive tolerances from the formats. In 16 bits every operation rounds, and in a recipe only matmuls do."""
    if not precision.half and not precision.recipe:
        return Tolerances(1e-4, 1e-4)
    half = torch.finfo(precision.half.dtype if precision.half else torch.bfloat16).eps / 2
    tolerances = Tolerances(output=10 * half, gradient=max(16 * half, 0.02), roundoff=half, scale=0.02)
    if not precision.recipe:
        return tolerances
    forward, backward = roundoffs(precision)
    plain = 0.05 if precision.half else 0.02
    return Tolerances(
        output=max(tolerances.output, min(4 * forward, 0.75)),
        gradient=max(tolerances.gradient, min(max(8 * forward, 4 * backward), 0.95)),
        roundoff=max(half, forward, backward),
        scale=0.1 if precision.delayed else 0.02,  # a scale that lags behind growing gradients clips them
        recipe_output=plain,
        recipe_gradient=plain,
    )


def roundoff_of(format: Format) -> float:
    """The largest relative error of rounding to the nearest normal value, or to an integer an eighth of the largest."""
    if not format.exponent_bits:
        return min(2.0 ** (2 - format.mantissa_bits), 0.25)
    return 2.0 ** -(format.mantissa_bits + 1)


def roundoffs(precision: Precision) -> tuple[float, float]:
    """The roundoffs of the coarsest format for inputs and weights, and for gradients, in the recipe or any rule."""
    recipes = [precision.recipe, *(rule.precision for rule in precision.rules)]
    casts = [(role, cast) for recipe in recipes if recipe for role, cast in casts_of(recipe)]
    found = [(role == GRADIENT, roundoff_of(cast.format)) for role, cast in casts]
    forward = max((roundoff for of_gradient, roundoff in found if not of_gradient), default=0.0)
    backward = max((roundoff for of_gradient, roundoff in found if of_gradient), default=0.0)
    return forward, backward


@dataclass(frozen=True)
class Finding:
    """The error of one tensor at one step. An error that is not finite is stored as infinite."""

    kind: Kind
    name: str
    step: int
    largest: float
    relative: float
    tolerance: float
    check: Check = "error"
    scale: float | None = None  # the multiple of fp32's tensor that this one is, where that is judged

    @property
    def db(self) -> float:
        return decibels(self.relative)

    @property
    def passed(self) -> bool:
        return self.relative <= self.tolerance and self.check != "rounding"

    def __str__(self) -> str:
        place = "the loss" if self.kind == "loss" else f"the {self.kind} of {self.name}"
        if self.name == UNCUT:
            place = f"the {self.kind} from the batch in parts, against that from the uncut batch,"
        if self.name == WHOLE:
            return "nothing is quantised, so the comparison says nothing about this precision"
        if self.kind == "buffer":
            place = f"the change in the buffer {self.name}"
        if self.check == "rounding":
            return f"on random operands, {place} is within {self.relative:.2g} of fp32's, so its quantisation is off"
        when = {"scale": f"up to step {self.step}", "matmul": "on random operands"}.get(
            self.check, f"at step {self.step}"
        )
        if self.scale is not None:
            return f"{when}, {place} is {self.scale:.3g} times fp32's (rounding explains 1 +- {self.tolerance:.2g})"
        error = f"is off by {self.relative:.3g}"
        if not math.isfinite(self.relative):
            error = "is not finite, or not of its shape"
        against = " against the same recipe run plainly" if self.check == "recipe" else ""
        return f"{when}, {place} {error}{against} (tolerance {self.tolerance:.3g})"


class LayerNoise(NamedTuple):
    """A converted layer's relative errors against fp32, over all compared steps. None where there is no such tensor."""

    name: str
    output: float | None  # given the same input
    gradient: float | None  # of its weight, with the noise that later layers have added
    scale: float | None  # of that gradient


def nothing_quantized(error: float = 0.0, least: float = 1.0) -> Finding:
    """Stands for a largest `error` that is below the `least` that a low precision would cause."""
    return Finding("output", WHOLE, 1, error, error, least, "rounding")


def measure(actual: Tensor, expected: Tensor, scale: float = 0.0, slack: Tensor | float = 0.0) -> tuple[float, float]:
    """Return the largest error and the relative one, which ignores `slack` and divides by at least `scale`."""
    actual, expected = (as_doubles(tensor) for tensor in (actual, expected))
    if actual.shape != expected.shape:
        return math.inf, math.inf
    same = actual == expected  # a mask's infinities are no error
    errors = (actual - expected).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf)
    excess = (errors - slack).clamp(min=0).nan_to_num(math.inf, math.inf).norm().item()
    size = max(expected.nan_to_num(0, 0, 0).norm().item(), scale, 1e-300)
    return errors.max().item() if errors.numel() else 0.0, excess / size


def as_doubles(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


@dataclass(frozen=True)
class Report:
    """The outcome of a comparison. Printing it gives the conclusion and the worst tensors."""

    findings: tuple[Finding, ...]  # each tensor at its worst step, in the order of execution
    first: Finding | None  # where the two first part: forward through the layers, back again, buffers, updates
    steps: int
    notes: tuple[str, ...] = ()
    layers: tuple[LayerNoise, ...] = ()  # those that are converted, in the model's order
    coverage: Coverage | None = None

    @property
    def passed(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join(parity_lines(as_json(self)))


def report(findings: Iterable[Finding], steps: int, notes: Sequence[str] = ()) -> Report:
    """Keep each tensor's worst finding, and the first failure. Within a step they come in the order of execution."""
    worst: dict[tuple[Kind, str, Check], Finding] = {}
    failures = []
    for finding in findings:
        key = finding.kind, finding.name, finding.check
        worst[key] = max(worst.get(key, finding), finding, key=_severity)
        failures += [] if finding.passed else [finding]
    order = {key: index for index, key in enumerate(dict.fromkeys(key[:2] for key in worst))}
    first = min(failures, key=lambda each: (each.step, order[each.kind, each.name], -each.relative), default=None)
    return Report(tuple(worst.values()), first, steps, tuple(dict.fromkeys(notes)))


def _severity(finding: Finding) -> float:
    """Order findings of one tensor. Those of a scale go by their tolerance, which differs between members."""
    return finding.relative / (finding.tolerance or 1e-300) if finding.check == "scale" else finding.relative


def as_json(of: Report) -> dict[str, Any]:
    def row(finding: Finding) -> dict[str, Any]:
        return asdict(finding) | {"db": finding.db, "passed": finding.passed}

    def layer_row(layer: LayerNoise) -> dict[str, Any]:
        output, gradient = (None if error is None else decibels(error) for error in (layer.output, layer.gradient))
        return {"name": layer.name, "output_db": output, "gradient_db": gradient, "gradient_scale": layer.scale}

    tensors = len({(finding.kind, finding.name) for finding in of.findings})
    holds = f"Parity holds for {tensors} tensors over {of.steps} steps."
    return {
        "passed": of.passed,
        "verdict": f"Parity is broken. First, {of.first}." if of.first else holds,
        "steps": of.steps,
        "notes": list(of.notes),
        "first": of.first and row(of.first),
        "precision": of.coverage and of.coverage.summary(),
        "layers": [layer_row(layer) for layer in of.layers],
        "rows": [row(finding) for finding in of.findings],
    }
