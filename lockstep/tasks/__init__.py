"""The loss that is trained, and the scores that are reported."""

__all__: list[str] = []
