"""Two trainings side by side."""

from lockstep.data.generated import Input, generate

__all__ = ["Input", "generate"]
