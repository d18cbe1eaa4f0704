"""Update rules and schedules."""

from lockstep.optim.lamb import Lamb

__all__ = ["Lamb"]
