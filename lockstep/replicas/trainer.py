"""`lockstep.replicate`: a replica layout for a model and an optimizer in the user's own loop."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lockstep.core.errors import UserError
from lockstep.core.torch_private import pytree
from lockstep.core.trees import select
from lockstep.core.world import World
from lockstep.engines.stack.vmapping import explain_vmap_error, over_members
from lockstep.modules.info import static_vmap_obstacle
from lockstep.optim.groups import option_without_a_rule, rule_of
from lockstep.optim.muon import Muon
from lockstep.replicas.engine import LocalReplicas
from lockstep.replicas.layout import Layout, check_shapes, is_sharded, shards_of

log = logging.getLogger(__name__)


def replicate(model: nn.Module, optimizer: torch.optim.Optimizer, layout: Layout) -> "Trainer":
    """Train `model`, whose `forward` returns its loss last, as the replicas of `layout`.

    If `torch.distributed` is initialised, the replicas are divided among its ranks, which start from the first one's
    weights. Every rank then passes the same whole batch, and gets the outputs of its own replicas.

    For independent models use `Ensemble`: here the loss is by default the mean over all replicas, which makes the
    gradient of a weight that only one of N replicas holds N times smaller.

    Args:
        model: A sharded weight has a first axis with a row for each shard, and `forward` sees one row.
        optimizer: torch's SGD, Adam or AdamW, or `lockstep.optim.Lamb`, over the model's parameters.
        layout: How many replicas there are, and which of them share data and weights.

    Returns:
        A trainer. Calling it with the model's inputs makes one update, or `layout.iterations` of them, and returns the
        model's outputs for each replica. Its `weights()` and `gradients()` return dicts by parameter name.

    Example:
        >>> class Projection(nn.Linear):
        ...     def forward(self, x):
        ...         y = super().forward(x)
        ...         return y, y.square().mean()
        >>> model = Projection(3, 2)
        >>> trainer = replicate(model, torch.optim.SGD(model.parameters(), lr=0.01), Layout(replicas=4))
        >>> outputs, losses = trainer(torch.randn(8, 3))  # two samples for each replica
        >>> outputs.shape, losses.shape
        (torch.Size([8, 2]), torch.Size([4]))
    """
    return Trainer(model, optimizer, layout)


def _padding_obstacle(model: nn.Module) -> str | None:
    """vmap joins the replicas' tables into one, and a backward pass outside it spares only the first padding row."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.padding_idx is not None:
            return f"vmap ignores the padding_idx of {name}"
    return None


class Trainer:
    """Call it with a batch to train. The model holds the new weights, and the optimizer its state."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, layout: Layout) -> None:
        self._model = model
        self._optimizer = optimizer
        self._layout = layout
        self._weights = dict(model.named_parameters())
        check_shapes(layout, {name: weight.shape for name, weight in self._weights.items()})
        _check_optimizer(optimizer)
        world = World.current()
        self._replicas = LocalReplicas(layout, world)
        self._in_turn = False
        if obstacle := _padding_obstacle(model) or static_vmap_obstacle(model):
            self._take_turns(obstacle)
        for tensor in (*model.parameters(), *model.buffers()) if world.size > 1 else ():
            tensor.detach().copy_(world.broadcast(tensor.detach()))

    def __call__(self, *inputs: Any) -> Any:
        """Make `layout.iterations` updates, and give the model's outputs, joined along their first axis.

        The first axis of a tensor input runs over iterations, micro-batches, data slices and samples, the last
        fastest. So does that of an output, with this rank's replicas in place of the slices. Other inputs go to
        every replica as they are.
        """
        layout = self._layout
        replicas = self._replicas
        dealt = {i: replicas.deal(value) for i, value in enumerate(inputs) if isinstance(value, Tensor) and value.ndim}
        results = []
        for iteration in range(layout.iterations):
            results += self._backward(inputs, {index: values[iteration] for index, values in dealt.items()})
            _step_by_shard(self._optimizer, {self._weights[n] for n in layout.weights if is_sharded(layout, n)})

        def joined(*passes: Tensor) -> Tensor:
            chosen = replicas.returned(torch.stack(passes).unflatten(0, (layout.iterations, -1))).flatten(0, 1)
            return chosen.flatten(0, 1) if chosen.ndim > 1 else chosen.squeeze(0)

        return pytree.tree_map(joined, *results)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the parameters: as the model holds them or, with `read_back="replica"`, a row for each replica."""
        layout = self._layout
        weights = {name: weight.detach().clone() for name, weight in self._weights.items()}
        if layout.read_back == "group":
            return weights
        shards = {name: weight if is_sharded(layout, name) else weight[None] for name, weight in weights.items()}
        return {name: each[shards_of(layout, name)] for name, each in shards.items()}

    def gradients(self) -> dict[str, Tensor]:
        """The gradients of the last update, after the reduction, for the parameters that have one."""
        return {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}

    def _take_turns(self, reason: str) -> None:
        self._in_turn = True
        log.warning(f"The replicas take turns: {reason}.")

    def _for_each_replica(
        self, forward: Callable[..., Any], weights: dict[str, Tensor], buffers: dict[str, Tensor], samples: Any
    ) -> Any:
        """Run `forward` under vmap or, if that fails, replica by replica. Each try gets fresh buffers."""
        if not self._in_turn:
            try:
                return over_members(forward)(weights | pytree.tree_map(torch.clone, buffers), samples)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._take_turns(explain_vmap_error(error))
        rows = [
            forward(select(weights, k) | pytree.tree_map(torch.clone, select(buffers, k)), select(samples, k))
            for k in range(self._replicas.count)
        ]
        return pytree.tree_map(lambda *values: torch.stack(values), *rows)

    def _backward(self, inputs: Sequence[Any], dealt: dict[int, Tensor]) -> list[Any]:
        """Leave one update's gradients in `.grad`, and give the outputs of each micro-batch."""
        replicas = self._replicas
        world = self._replicas.world
        buffers = {name: replicas.spread(name, buffer) for name, buffer in self._model.named_buffers()}

        def forward(tensors: dict[str, Tensor], own: dict[int, Tensor]) -> tuple[Any, dict[str, Tensor]]:
            outputs = functional_call(self._model, tensors, tuple(own.get(i, value) for i, value in enumerate(inputs)))
            return outputs, {name: tensors[name].detach() for name in buffers}  # which the model may have assigned

        self._model.zero_grad()
        results = []
        for micro_batch in range(self._layout.accumulate):
            weights = {name: replicas.spread(name, weight) for name, weight in self._weights.items()}
            samples = {i: values[micro_batch] for i, values in dealt.items()}
            outputs, buffers = self._for_each_replica(forward, weights, buffers, samples)
            loss = outputs[-1] if isinstance(outputs, tuple | list) else outputs
            if not isinstance(loss, Tensor) or loss.numel() != replicas.count:
                raise UserError("A replicated model must return its loss, one number, as its last output.")
            (loss.sum() / replicas.divisor).backward()
            results.append(pytree.tree_map(Tensor.detach, outputs))

        for name in set().union(*world.gather(set(self.gradients()))) - set(self.gradients()):
            self._weights[name].grad = torch.zeros_like(self._weights[name])  # only other ranks have reached it
        grads = list(self.gradients().values())
        for grad, total in zip(grads, world.sum_all(grads), strict=True):
            grad.copy_(total)
        for name, buffer in self._model.named_buffers():  # BatchNorm's statistics become their mean over the replicas
            rows = buffers[name]
            moved = world.sum((rows - buffer).sum(0)) / self._layout.replicas if rows.is_floating_point() else None
            buffer.copy_(rows[0] if moved is None else buffer + moved.nan_to_num())
        return results


def _check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimizer that we do not know. It may keep state across tensors, and so mix the shards."""
    name = type(optimizer).__name__
    if option := option_without_a_rule(optimizer):
        raise UserError(f"Replicas cannot follow {name}'s {option}. Leave it at its default.")
    # Muon has already taken a stack of vectors for a matrix, and a stack of matrices for a convolution.
    if isinstance(optimizer, Muon) or rule_of(optimizer, optimizer.param_groups[0]) is None:
        raise UserError(
            f"Replicas do not know {name}, which might mix the shards of a weight. "
            "Use torch's SGD, Adam or AdamW, or lockstep.optim.Lamb."
        )


def _step_by_shard(optimizer: torch.optim.Optimizer, sharded: Collection[Tensor]) -> None:
    """Step each shard as a tensor of its own. Between steps their state is stacked, under the parameter itself."""
    views = {weight: weight.detach().unbind() for weight in sharded if weight.grad is not None}
    for weight, shards in views.items():
        state = optimizer.state.pop(weight, {})
        for index, shard in enumerate(shards):
            shard.grad = weight.grad[index]  # type: ignore[index]
            optimizer.state[shard] = {key: rows[index] for key, rows in state.items()}
    whole: list[Any] = [group["params"] for group in optimizer.param_groups]
    try:
        for group in optimizer.param_groups:
            group["params"] = [tensor for weight in group["params"] for tensor in views.get(weight, [weight])]
        optimizer.step()
    finally:
        for group, weights in zip(optimizer.param_groups, whole, strict=True):
            group["params"] = weights
        for weight, shards in views.items():
            states = [optimizer.state.pop(shard) for shard in shards]
            if stacked := {key: torch.stack([torch.as_tensor(own[key]) for own in states]) for key in states[0]}:
                optimizer.state[weight] = stacked
