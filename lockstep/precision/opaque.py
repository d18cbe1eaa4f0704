"""Functions that the compiler must not look into: it would inline every step, and take many minutes over a layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.core.pieces import is_dtensor


def opaque(name: str, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a function of each run along the last axis, which has no gradient and gives a new tensor."""

    def run(values: Tensor) -> Tensor:
        return function(values).contiguous()

    operator = torch.library.custom_op(f"lockstep::{name}", run, mutates_args=())
    operator.register_fake(run)
    operator.register_vmap(lambda _, dims, values: (operator(values.movedim(dims[0], 0)), 0))

    def call(values: Tensor) -> Tensor:
        is_compiled = torch.compiler.is_compiling() and not (torch.compiler.is_exporting() or is_dtensor(values))
        return operator(values) if is_compiled else function(values)

    return call
