"""Two trainings side by side."""

from lockstep.data.offline import Input, generate

__all__ = ["Input", "generate"]
