"""How a step is executed."""

__all__: list[str] = []
