"""From configs to the objects that train them. Importing this imports torch."""

from lockstep.experiments.builders.training import Training, build

__all__ = ["Training", "build"]
