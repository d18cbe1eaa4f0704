"""How far a tensor may be off, derived from the formats that a precision rounds to."""

from typing import NamedTuple

import torch

from lockstep.precision.formats import Format
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import GRADIENT, casts_of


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
