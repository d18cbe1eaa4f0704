"""Precision is format x scaling x back end: a recipe fixes the arithmetic, and a back end only executes it.

Attributes:
    RECIPES: The `Recipe` of each preset, by its name. `dataclasses.replace` makes a variant of one, or of its casts.
    UNQUANTIZED: The `Cast` that leaves an operand as it is.
"""

from lockstep.precision.casts import UNQUANTIZED, Cast
from lockstep.precision.formats import Format
from lockstep.precision.library import health, load_state_dict, state_dict, unquantize
from lockstep.precision.recipes import RECIPES, Recipe
from lockstep.precision.rotations import RandomHadamard
from lockstep.precision.single_matmul import scaled_mm

__all__ = [
    "RECIPES",
    "UNQUANTIZED",
    "Cast",
    "Format",
    "RandomHadamard",
    "Recipe",
    "health",
    "load_state_dict",
    "scaled_mm",
    "state_dict",
    "unquantize",
]
