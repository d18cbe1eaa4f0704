"""Outputs that have the right shape and the wrong meaning, with which a model would train and be scored in silence."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError
from lockstep.modules.spec import seed_host

_TOLERANCE = 1e-4  # of an output's norm: a mixture of experts adds in another order when another input changes
# The nodes of autograd that pass values on as they are.
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone", "ToCopy", "Alias")


def check_logits(task: str, scores: Tensor) -> None:
    """A sigmoid shows only in the graph, since a few logits may lie between 0 and 1 by chance."""
    if task == "binary" and _last_operation(scores) == "Sigmoid":
        last = "sigmoid"
    elif task in ("classification", "language") and _sum_to_one(scores.detach().float()):
        last = "softmax"
    else:
        return
    raise UserError(
        f"The model returns probabilities, and Lockstep scores logits, so it would apply {last} again. Remove the "
        f"model's last {last}, or keep its outputs as they are with task=custom and a loss of your own."
    )


def _last_operation(scores: Tensor) -> str:
    node: Any = scores.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node.name().partition("Backward")[0] if node is not None else ""


def _sum_to_one(rows: Tensor) -> bool:
    return rows.ndim > 1 and rows.shape[-1] > 1 and bool((rows >= 0).all() and (rows.sum(-1) - 1).abs().max() < 1e-5)


def moves(output: Callable[[Any], Tensor], inputs: Any, other: Any) -> bool:
    """Whether the output for `other` differs from that for `inputs`, by more than it does from call to call."""

    def seeded(given: Any) -> Tensor:
        seed_host(0)
        return output(given).float()

    before, again, after = seeded(inputs), seeded(inputs), seeded(other)
    return bool((after - before).norm() > _TOLERANCE * before.norm() + 10 * (again - before).norm())


def check_batch_first(model: nn.Module, call: Callable[[Inputs], Tensor], pairs: Sequence[Inputs]) -> None:
    """Refuse a layer that takes the batch for time, which shows in two `pairs` of samples that share the second."""
    time_first = [name for name, layer in model.named_modules() if getattr(layer, "batch_first", True) is False]
    if not time_first:
        return
    if call(pairs[0]).shape[:1] == (2,) and moves(lambda pair: call(pair)[1], *pairs):
        raise UserError(
            f"A sample's output changes with the other samples of its batch: {time_first[0] or 'the model'} takes "
            "[time, batch], and the inputs are [batch, time]. Give it batch_first=True."
        )
