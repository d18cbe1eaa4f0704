"""What a person sees of a run."""

__all__: list[str] = []
