"""A recipe gives a cast to each operand of a layer's three matmuls. Names are presets, and rules mix them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from lockstep.core.errors import UserError, nearest
from lockstep.precision.casts import DELAYED, ROW, UNQUANTIZED, Cast
from lockstep.precision.formats import E2M1, E4M3, E5M2, INT4, INT8
from lockstep.precision.rotations import RandomHadamard, hadamard

ROLES = ("input", "weight", "gradient")
INPUT, WEIGHT, GRADIENT = range(3)
PASSES = {"forward": (INPUT, WEIGHT), "input_gradient": (GRADIENT, WEIGHT), "weight_gradient": (GRADIENT, INPUT)}
MX_BLOCK = 32

Matmul = tuple[Cast, Cast] | torch.dtype


@dataclass(frozen=True)
class Recipe:
    """The arithmetic of a converted layer: for each matmul a pair of casts, or a dtype in which it is not quantised.

    `RECIPES` has the presets by name, to change with `dataclasses.replace`. The cast `UNQUANTIZED` leaves one operand
    as it is.

    Args:
        forward: The casts of the input and the weight.
        input_gradient: The casts of the output's gradient and the weight.
        weight_gradient: The casts of the output's gradient and the input. Its inner dimension runs along the tokens.

    Example:
        >>> cast = Cast(Format(exponent_bits=3, mantissa_bits=2), block=(1, 32), scale="mx_ceil")
        >>> only_forward = Recipe(forward=(cast, cast))
        >>> everywhere = Recipe.of(cast)
        >>> only_weights = Recipe(forward=(UNQUANTIZED, cast))
    """

    forward: Matmul = torch.float32
    input_gradient: Matmul = torch.float32
    weight_gradient: Matmul = torch.float32

    def __post_init__(self) -> None:
        for name in PASSES:
            matmul = getattr(self, name)
            if matmul in (torch.float32, torch.bfloat16):
                continue
            if not isinstance(matmul, tuple) or [type(cast) for cast in matmul] != [Cast, Cast]:
                raise UserError(f"{name} must be a pair of Casts, torch.float32 or torch.bfloat16, not {matmul!r}.")
            if matmul[0].transform != matmul[1].transform:
                raise UserError(f"The two casts of {name} need the same transform, or it would change their product.")
            if matmul[0].transform and not (matmul[0].rounds or matmul[1].rounds):
                raise UserError(f"{name} has a transform, but quantises neither operand. Drop the transform.")
            if matmul[0].from_forward or (name == "forward" and matmul[1].from_forward):
                raise UserError(f"from_forward is for the second cast of a backward matmul. Drop it from {name}.")

    @classmethod
    def of(cls, input: Cast, weight: Cast | None = None, gradient: Cast | None = None) -> "Recipe":
        """Make a recipe in which each tensor gets the same cast in both of the matmuls that take it.

        Args:
            input: The cast of the layer's input.
            weight: The cast of its weight. None is the input's.
            gradient: The cast of its output's gradient. None is the input's.

        Returns:
            A recipe that quantises all three matmuls.
        """
        weight = weight or input
        gradient = gradient or input
        return cls((input, weight), (gradient, weight), (gradient, input))


def starting_cast(recipe: Recipe, name: str) -> Cast | None:
    """The forward cast whose result a backward matmul takes as its second operand, if it does."""
    casts = getattr(recipe, name)
    if not (isinstance(casts, tuple) and casts[1].from_forward and isinstance(recipe.forward, tuple)):
        return None
    cast = recipe.forward[PASSES[name][1]]
    return cast if cast.rounds else None


def roundings(recipe: Recipe, name: str) -> list[Cast]:
    """Every cast that rounds an operand on its way into a matmul."""
    casts = getattr(recipe, name)
    found = [*casts, starting_cast(recipe, name)] if isinstance(casts, tuple) else []
    return [cast for cast in found if cast and cast.rounds]


def quantized_passes(recipe: Recipe) -> dict[str, tuple[Cast, Cast]]:
    return {name: getattr(recipe, name) for name in PASSES if roundings(recipe, name)}


def casts_of(recipe: Recipe) -> Iterator[tuple[int, Cast]]:
    """Yield every cast of a recipe, with the role of its operand."""
    for name, casts in quantized_passes(recipe).items():
        yield from zip(PASSES[name], casts, strict=True)


def with_casts(recipe: Recipe, change: Callable[[int, Cast], Cast]) -> Recipe:
    changed: dict[str, Any] = {
        name: tuple(map(change, PASSES[name], casts)) for name, casts in quantized_passes(recipe).items()
    }
    return replace(recipe, **changed)


def _nvfp4(scale: str) -> Recipe:
    """NVIDIA, "Pretraining Large Language Models with NVFP4" (2025). Square tiles round a weight alike both ways.

    `scale` is for the operands that are neither rotated nor rounded stochastically, as TransformerEngine allows.
    """
    plain = Cast(E2M1, (1, 16), "two_level")
    weight = Cast(E2M1, (16, 16), scale)
    gradient = replace(plain, stochastic=True)
    rotated = (replace(gradient, transform=hadamard), replace(plain, transform=hadamard))
    return Recipe((replace(plain, scale=scale), weight), (gradient, weight), rotated)


def _quartet2() -> Recipe:
    """IST-DASLab's Quartet II."""
    forward = Cast(E2M1, (1, 16), "four_over_six_mse")
    gradient = Cast(E2M1, (1, 16), "ms_eden", transform=RandomHadamard(128))
    backward = (gradient, replace(gradient, from_forward=True))
    return Recipe((forward, forward), backward, backward)


def _weight_only(weight: Cast) -> Recipe:
    """Quantisation-aware training: the model with rounded weights, whose gradient passes straight through to them.

    Every weight gets its gradient, whereas torchao gives none to a group's largest if it rounds beyond the range.
    """
    rounded = replace(UNQUANTIZED, from_forward=True)
    return Recipe((UNQUANTIZED, weight), (UNQUANTIZED, rounded), (UNQUANTIZED, UNQUANTIZED))


_MXFP4 = Cast(E2M1, (1, MX_BLOCK), "mx_ceil")
RECIPES = {
    "fp8": Recipe.of(Cast(E4M3, scale=DELAYED), gradient=Cast(E5M2, scale=DELAYED)),
    "fp8_current": Recipe.of(Cast(E4M3), gradient=Cast(E5M2)),
    "fp8_rowwise": Recipe.of(Cast(E4M3, ROW, "power_of_two")),
    "fp8_blockwise": Recipe.of(Cast(E4M3, (1, 128), "power_of_two"), weight=Cast(E4M3, (128, 128), "power_of_two")),
    "mxfp8": Recipe.of(Cast(E4M3, (1, MX_BLOCK), "mx_ceil")),
    "mxfp4": Recipe.of(_MXFP4, gradient=replace(_MXFP4, stochastic=True)),
    "nvfp4": _nvfp4("two_level"),
    "nvfp4_4over6": _nvfp4("four_over_six"),
    "quartet2": _quartet2(),
    "int8": Recipe.of(Cast(INT8, ROW, "absmax")),
    "int4_weights": _weight_only(Cast(INT4, (1, 32), "full_range")),
}
_WIDE = {"fp32": Recipe(), "bf16": Recipe(torch.bfloat16, torch.bfloat16, torch.bfloat16)}


def find_recipe(precision: Any, presets: Mapping[str, Recipe] = RECIPES) -> Recipe:
    if isinstance(precision, Recipe):
        return precision
    if not isinstance(precision, str) or precision not in presets:
        is_wide = isinstance(precision, str) and precision in _WIDE and "fp32" not in presets
        fix = " For fp32, leave the model as it is, and for 16 bits, use torch.autocast." if is_wide else ""
        raise UserError(f"The precision must be one of {', '.join(presets)}, or a Recipe, not {precision!r}.{fix}")
    return presets[precision]


@dataclass(frozen=True)
class Rule:
    """Gives some passes of some layers another precision, from a step on. Steps count from 1."""

    precision: Recipe
    layers: str = "*"
    passes: tuple[str, ...] = tuple(PASSES)
    from_step: int = 0

    @classmethod
    def parse(cls, entry: Any) -> "Rule":
        """From a dict, as users write it."""
        keys = [field.name for field in fields(cls)]
        if not isinstance(entry, Mapping) or "precision" not in entry:
            raise UserError(f"A rule is a dict such as {{'layers': 'head', 'precision': 'fp32'}}, not {entry!r}.")
        for key in entry.keys() - keys:
            raise UserError(f"A rule has no key {key!r}. Nearest: {nearest(str(key), keys)}")
        passes = entry.get("passes", tuple(PASSES))
        if not isinstance(passes, list | tuple) or not passes or not set(passes) <= set(PASSES):
            raise UserError(f"A rule's passes are a list of some of {', '.join(PASSES)}, not {passes!r}.")
        rule = cls(**{**entry, "precision": find_recipe(entry["precision"], RECIPES | _WIDE)})
        if not isinstance(rule.layers, str) or not isinstance(rule.from_step, int) or rule.from_step < 0:
            raise UserError(f"A rule's layers are one pattern, and its from_step is a whole number, unlike {entry!r}.")
        return replace(rule, passes=tuple(passes))


def recipe_at(recipe: Recipe, rules: Sequence[Rule], layer: str, step: int) -> Recipe:
    """The last rule that matches wins, pass by pass."""
    for rule in rules:
        if rule.from_step <= step and fnmatchcase(layer, rule.layers):
            recipe = replace(recipe, **{name: getattr(rule.precision, name) for name in rule.passes})
    return recipe


def first_steps(rules: Sequence[Rule]) -> list[int]:
    """The first step of each phase of a training. Within a phase, no layer changes its recipe."""
    return sorted({1, *(max(1, rule.from_step) for rule in rules)})
