"""Update rules and schedules."""

from lockstep.optim.lamb import Lamb
from lockstep.optim.muon import Muon

__all__ = ["Lamb", "Muon"]
