"""Precision is format x scaling x back end: a recipe fixes the arithmetic, and a back end only executes it."""

from lockstep.precision.casts import Cast
from lockstep.precision.formats import Format
from lockstep.precision.library import health, load_state_dict, state_dict, unquantize
from lockstep.precision.recipes import Recipe

__all__ = ["Cast", "Format", "Recipe", "health", "load_state_dict", "state_dict", "unquantize"]
