"""Matmuls with matrices that are stacked in one tensor, as the experts of a mixture are.

However they are written, they become one linear map for each expert. So each has its own scales, no block spans two of
them, and they compute what as many `nn.Linear`s would.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.core.torch_private import never_compiled
from lockstep.precision import grouped_kernel
from lockstep.precision.layer import QuantizedLayer


class Weight(NamedTuple):
    """A converted layer's weight, or what a model has made of it on the way to a matmul."""

    tensor: Tensor
    layer: QuantizedLayer
    # Whose values it holds: one matrix's, or those of several along its first axis. A tensor if the data chose them.
    experts: int | range | Tensor

    def viewed(self, view: Tensor) -> "Weight | None":
        """None if the view mixes experts."""
        experts = self.experts
        if isinstance(experts, int) or (isinstance(experts, Tensor) and not experts.ndim):
            return Weight(view, self.layer, experts)
        apart = self.tensor.stride(0) * (len(self.tensor) // max(len(experts), 1))  # also if they lie end to end
        first = (_offset(view) - _offset(self.tensor)) // apart if apart else -1
        if not 0 <= first < len(experts):
            return None
        if view.ndim > 2 and view.stride(0) == apart and first + len(view) <= len(experts):
            return Weight(view, self.layer, experts[first : first + len(view)])
        extent = sum([(size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True)])
        return Weight(view, self.layer, experts[first]) if extent < apart else None

    def indexed(self, index: Any, result: Tensor) -> "Weight | None":
        first, *others = index if isinstance(index, tuple) and index else (index,)
        if any(isinstance(each, Tensor | list) for each in others):
            return None
        if not isinstance(first, Tensor | list):
            return self.viewed(result)
        if self.tensor.ndim < 3:  # the rows of a table
            return None
        if isinstance(self.experts, int):
            return Weight(result, self.layer, self.experts)
        numbers = self.experts if isinstance(self.experts, Tensor) else list(self.experts)
        chosen = torch.as_tensor(numbers, device=result.device)[first]
        return Weight(result, self.layer, chosen) if chosen.ndim < 2 else None

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear` with this weight as a `matrix`, in whichever shape the matmul needs it."""
        if isinstance(self.experts, Tensor):
            return _linear_of_chosen(self, x, matrix, bias)
        return self.layer.linear(x, matrix, bias, self.experts if isinstance(self.experts, int) else self.experts[0])

    def each(self, count: int) -> Sequence[int]:
        """The experts of so many matrices."""
        if isinstance(self.experts, range):
            return self.experts
        if isinstance(self.experts, int):
            return [self.experts] * count
        return self.experts.expand(count).tolist()


def _offset(tensor: Tensor) -> int:
    """The compiler cannot read a storage offset, but it can read a size. It drops the unused operation."""
    return (
        _as_long_as_offset(tensor.detach()).shape[0] if torch.compiler.is_compiling() else int(tensor.storage_offset())
    )


def _sized_by_offset(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.storage_offset(), 0)


_as_long_as_offset = torch.library.custom_op("lockstep::as_long_as_offset", _sized_by_offset, mutates_args=())
_as_long_as_offset.register_fake(_sized_by_offset)


@never_compiled
def _linear_of_chosen(weight: Weight, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return weight.layer.linear(x, matrix, bias, weight.each(1)[0])


def matmul(x: Tensor, weight: Weight, matrices: Tensor) -> Tensor:
    """`x @ matrices`, which are the weight's: [inner, outer], or [experts, inner, outer]."""
    if matrices.ndim == 2:
        return weight.linear(x, matrices.T)
    if len(matrices) == 1 or not matrices.stride(0):  # one matrix, which is broadcast
        y = weight.linear(x, matrices[0].T)
        return y.expand(torch.broadcast_shapes(y.shape, (len(matrices), 1, 1))).contiguous()
    x = x.expand(*x.shape[:-3], len(matrices), *x.shape[-2:])
    return _batched(x.movedim(-3, 0), weight, matrices.mT).movedim(0, -3).contiguous()


def grouped(x: Tensor, weight: Weight, matrices: Tensor, ends: Tensor) -> Tensor:
    """`F.grouped_mm` of rows that are sorted by expert. Those after the last group become zeros."""
    context = weight.layer.context
    if (rule := weight.layer.grouped_rules[context.clock.phase]) and not context.is_observed and len(x):
        return grouped_kernel.grouped_linear(x, matrices.mT, ends, rule)
    return _group_by_group(x, weight, matrices, ends)


@never_compiled
def _group_by_group(x: Tensor, weight: Weight, matrices: Tensor, ends: Tensor) -> Tensor:
    sizes = ends.diff(prepend=ends.new_zeros(1), append=ends.new_full((1,), len(x))).tolist()
    *groups, rest = x.split(sizes)
    results = _linears(weight.layer, groups, matrices.mT, weight.each(len(matrices)))
    return torch.cat([*results, results[0].new_zeros(len(rest), matrices.shape[-1])])


def einsum(equation: str, x: Tensor, weight: Weight, position: int) -> Tensor | None:
    """`torch.einsum` of two operands, with the weight at this position. None if it is no matmul."""
    terms, arrow, result = equation.partition("->")
    labels = [_labels(term) for term in terms.split(",")]
    of_weight, of_x = labels[position], labels[1 - position]
    both = of_weight + of_x
    of_result = _labels(result) if arrow else sorted(label for label in both if both.count(label) == 1)
    if "..." in of_weight or len(set(of_weight)) < len(of_weight) or len(set(of_x)) < len(of_x):
        return None

    inner = [label for label in of_weight if label in of_x and label not in of_result]
    outer = [label for label in of_weight if label not in of_x and label in of_result]
    is_stack = len(of_weight) == 3 and any(label in of_weight[1:] for label in inner)
    expert = of_weight[:1] if is_stack and any(label in of_weight[1:] for label in outer) else []
    inner, outer = ([label for label in of if label not in expert] for of in (inner, outer))
    is_gathered = isinstance(weight.experts, Tensor) and weight.experts.ndim > 0
    if not (inner and outer) or len(expert + inner + outer) != len(of_weight) or (is_gathered and not expert):
        return None

    tokens = [label for label in of_x if label not in expert + inner]
    is_shared = not (expert and expert[0] in of_x)
    x = _arranged(x, of_x, ([] if is_shared else expert) + tokens + inner).flatten(-len(inner))
    arranged = _arranged(weight.tensor, of_weight, expert + outer + inner)
    matrices = arranged.flatten(-len(inner)).flatten(len(expert), -2)
    if x.shape[-1] != matrices.shape[-1]:  # an axis is broadcast
        return None
    if expert:
        y = _batched(x.expand(len(matrices), *x.shape[0 if is_shared else 1 :]), weight, matrices)
    else:
        y = weight.linear(x, matrices)
    y = y.reshape(*y.shape[:-1], *arranged.shape[len(expert) : -len(inner)])
    return _arranged(y, expert + tokens + outer, of_result)


def _labels(term: str) -> list[str]:
    """An ellipsis is one of them."""
    return ["..." if label == "." else label for label in term.replace("...", ".").replace(" ", "")]


def _arranged(tensor: Tensor, labels: list[str], wanted: list[str]) -> Tensor:
    """With its axes in another order, and summed over those that are not wanted."""
    return torch.einsum(f"{''.join(labels)}->{''.join(wanted)}", tensor)


def _batched(x: Tensor, weight: Weight, matrices: Tensor) -> Tensor:
    """From [count, ..., inner] and [count, outer, inner], [count, ..., outer]."""
    if isinstance(weight.experts, Tensor):
        return _gathered(x, weight.layer, matrices, weight.experts)
    return torch.stack(_linears(weight.layer, x.unbind(), matrices, weight.each(len(matrices))))


@never_compiled
def _gathered(x: Tensor, layer: QuantizedLayer, matrices: Tensor, experts: Tensor) -> Tensor:
    """Each token has come with a copy of its expert. The tokens of one expert are multiplied together, by one copy."""
    experts, order = experts.expand(len(x)).sort(stable=True)
    chosen, sizes = experts.unique_consecutive(return_counts=True)
    copies = matrices[order[sizes.cumsum(0) - sizes]]
    return torch.cat(_linears(layer, x[order].split(sizes.tolist()), copies, chosen.tolist()))[order.argsort()]


def _linears(layer: QuantizedLayer, xs: Sequence[Tensor], matrices: Tensor, experts: Sequence[int]) -> list[Tensor]:
    return [layer.linear(x, matrix, None, e) for x, matrix, e in zip(xs, matrices.unbind(), experts, strict=True)]
