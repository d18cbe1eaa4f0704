"""From configs to the arguments of a training. Importing this imports torch."""

from lockstep.experiments.builders.description import introduce
from lockstep.experiments.builders.training import build

__all__ = ["build", "introduce"]
