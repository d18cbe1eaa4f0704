"""The library under Lockstep's commands. Only the names in an ``__all__`` are public.

Importing this package must not import torch: help and config errors pass through it.
"""

__version__ = "0.1.0"
__all__: list[str] = []
