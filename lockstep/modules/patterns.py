"""Choosing a model's parameters by name."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor

from lockstep.core.errors import UserError, nearest


def matching(named: Mapping[str, Tensor], patterns: Sequence[str], option: str) -> set[Tensor]:
    """The tensors that a pattern names, or that lie in a layer that it names. `option` is where the patterns stand."""
    matched: set[Tensor] = set()
    for pattern in patterns:
        found = [w for name, w in named.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not found:
            layers = {name.rsplit(".", cuts)[0] for name in named for cuts in range(name.count(".") + 1)}
            raise UserError(
                f"{option} has '{pattern}', which matches no layer or parameter. Nearest: {nearest(pattern, layers)}"
            )
        matched.update(found)
    return matched
