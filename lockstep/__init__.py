"""The library under Lockstep's commands. Only the names in an ``__all__`` are public.

Importing this package must not import torch: help and config errors pass through it. So its names load when used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.core.equivalence import verdict
    from lockstep.core.errors import UserError
    from lockstep.ensemble.ensemble import Ensemble
    from lockstep.parity.modules import compare
    from lockstep.parity.sensitivity import sensitivity
    from lockstep.precision.library import quantize
    from lockstep.replicas.layout import Group, Layout
    from lockstep.replicas.trainer import replicate

__version__ = "0.2.0"
__all__ = ["Ensemble", "Group", "Layout", "UserError", "compare", "quantize", "replicate", "sensitivity", "verdict"]

_HOMES = {
    "Ensemble": "ensemble.ensemble",
    "Group": "replicas.layout",
    "Layout": "replicas.layout",
    "UserError": "core.errors",
    "compare": "parity.modules",
    "quantize": "precision.library",
    "replicate": "replicas.trainer",
    "sensitivity": "parity.sensitivity",
    "verdict": "core.equivalence",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lockstep.{_HOMES[name]}"), name)
