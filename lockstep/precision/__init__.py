"""Precision is format x scaling x back end: a recipe fixes the arithmetic, and a back end only executes it."""

__all__: list[str] = []
