"""Keeping copies of gathered weights out of what a forward pass saves for the backward pass.

A linear layer saves its weight's transpose or, under autocast, its 16-bit copy. Those outlive the gathered weight, and
by the end of the pass they would add up to the whole model. So they are made again once it has been gathered again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.torch_private import recomputing_when_compiled

Step = Callable[[Tensor], Tensor]


@contextmanager
def without_saved_weights() -> Iterator[None]:
    """Around a forward pass. The hooks cannot tell what a compiled block's copies are, so the compiler drops those."""
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack), recomputing_when_compiled():
        yield


def _pack(tensor: Tensor) -> tuple[Tensor, list[Step]]:
    base = tensor._base
    if isinstance(base, nn.Parameter) and _is_transpose(tensor, base):
        return base, [Tensor.t]
    steps: list[Step] = []
    node: Any = tensor.grad_fn
    while node is not None and node.name() in ("TBackward0", "ToCopyBackward0"):
        is_cast = node.name() == "ToCopyBackward0"
        steps.insert(0, partial(Tensor.to, dtype=node._input_metadata[0].dtype) if is_cast else Tensor.t)
        node = node.next_functions[0][0]
    weight = getattr(node, "variable", None)
    if isinstance(weight, nn.Parameter) and weight.device == tensor.device and tensor._version == 0:
        return weight, steps
    return (tensor if tensor.is_leaf else tensor.detach()), []


def _is_transpose(view: Tensor, base: Tensor) -> bool:
    return base.ndim == 2 and view.shape == base.shape[::-1] and view.stride() == base.stride()[::-1]


def _unpack(packed: tuple[Tensor, list[Step]]) -> Tensor:
    source, steps = packed
    tensor = source.detach()
    for step in steps:
        tensor = step(tensor)
    return tensor
