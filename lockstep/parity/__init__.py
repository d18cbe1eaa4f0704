"""Two trainings side by side."""

from lockstep.parity.inputs import Input, generate

__all__ = ["Input", "generate"]
