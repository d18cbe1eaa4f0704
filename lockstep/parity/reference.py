"""What an engine's step must compute, worked out by plain eager PyTorch on the CPU."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lockstep.core.batch import Inputs, all_micro_batches
from lockstep.core.torch_private import BatchNormBase
from lockstep.core.trees import select, tree_map, under
from lockstep.core.world import World
from lockstep.modules.activations import ActivationRecorder, hooked
from lockstep.modules.calling import Signature
from lockstep.modules.tensors import named_tensors
from lockstep.parity.traces import Trace, gradients_of
from lockstep.replicas.layout import Layout, is_sharded, micro_batch, shards_of, slices_of
from lockstep.tasks.loss import reciprocal
from lockstep.tasks.loss_only import OwnLoss
from lockstep.tasks.task import Task


class MicroBatch(NamedTuple):
    """Samples that go through the model together, and so share BatchNorm's statistics."""

    key: str  # the rank or the replica, and the micro-batch
    samples: slice
    replica: int = 0


def micro_batches_by_rank(total: int, most: int, world: World) -> Iterator[MicroBatch]:
    for (rank, number), samples in all_micro_batches(total, most, world.size).items():
        yield MicroBatch(f"{rank}.{number}", samples)


def micro_batches_by_replica(total: int, layout: Layout) -> Iterator[MicroBatch]:
    size = micro_batch(layout, total)
    slices = slices_of(layout)
    for index in range(layout.accumulate):
        for replica, own in enumerate(slices):
            start = (index * (max(slices) + 1) + own) * size
            yield MicroBatch(f"{replica}.{index}", slice(start, start + size), replica)


def take_tensors(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    for name, tensor in named_tensors(model).items():
        if name in tensors and tensors[name].shape == tensor.shape and not tensor.is_sparse:
            tensor.detach().copy_(tensors[name])


@dataclass(frozen=True)
class Reference:
    """One member as a plain fp32 model on the CPU."""

    model: nn.Module  # as one replica has it; its tensors are replaced for every trace
    signature: Signature
    task: Task
    layout: Layout | None = None
    scrambles: bool = False  # gives the gradient of each of the model's outputs a random sign

    @property
    def has_batch_statistics(self) -> bool:
        return any(isinstance(layer, BatchNormBase) and layer.training for layer in self.model.modules())

    def trace(
        self,
        tensors: list[dict[str, Tensor]],
        inputs: Inputs,
        targets: Tensor,
        parts: list[MicroBatch],
        their_outputs: dict[str, Tensor],
    ) -> Trace:
        """Run the model on each micro-batch, and the loss on the whole batch. `tensors` has each replica's weights."""
        if self.layout:
            return self._by_replica(self.layout, tensors, inputs, targets, parts, their_outputs)
        take_tensors(self.model, tensors[0])
        passes = [self._forward(inputs, part, their_outputs) for part in parts]
        size = 0.0
        if isinstance(self.task, OwnLoss):
            shares = [len(targets[part.samples]) / len(targets) for part in parts]
            terms = [
                (out, targets[part.samples], share) for (out, _), part, share in zip(passes, parts, shares, strict=True)
            ]
            loss = torch.stack([self.task.loss(out, labels).total * share for out, labels, share in terms]).sum()
            size = sum(self.task.loss(out.abs(), labels).total.item() * share for out, labels, share in terms)
        else:
            loss = self.task.loss(torch.cat([torch.atleast_1d(out) for out, _ in passes]), targets).mean()
        activations = {key: output for _, own in passes for key, output in own.items()}
        return Trace(loss.detach(), activations, gradients_of(self.model, loss), size)

    def _by_replica(
        self,
        layout: Layout,
        tensors: list[dict[str, Tensor]],
        inputs: Inputs,
        targets: Tensor,
        parts: list[MicroBatch],
        their_outputs: dict[str, Tensor],
    ) -> Trace:
        """Each replica has a loss of its own. A sharded weight's gradient has a row for each shard."""
        total = torch.zeros(())
        count = 0.0
        size = 0.0
        activations: dict[str, Tensor] = {}
        gradients: dict[str, Tensor] = {}
        for part in parts:
            take_tensors(self.model, tensors[part.replica])
            outputs, own = self._forward(inputs, part, their_outputs)
            activations |= own
            loss = self.task.loss(outputs, targets[part.samples])
            total = total + loss.total.detach()
            count += float(loss.counted)
            if isinstance(self.task, OwnLoss):
                size += self.task.loss(outputs.abs(), targets[part.samples]).total.item() / len(parts)
            for name, grad in gradients_of(self.model, loss.total).items():
                if is_sharded(layout, name):
                    shards = torch.tensor(shards_of(layout, name))
                    grad = torch.stack([grad * (shard == shards[part.replica]) for shard in shards.unique()])
                gradients[name] = gradients.get(name, 0) + grad
        factor = reciprocal(count) * (len(parts) if layout.reduction == "sum" else 1)
        return Trace(total * reciprocal(count), activations, {name: g * factor for name, g in gradients.items()}, size)

    def _forward(
        self, inputs: Inputs, part: MicroBatch, their_outputs: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        recorder = ActivationRecorder(under(f"{part.key}/", their_outputs))
        with hooked(self.model, recorder):
            outputs = self.signature.call(self.model, tree_map(torch.clone, select(inputs, part.samples)))
        if self.scrambles and outputs.requires_grad:
            outputs.register_hook(partial(_with_random_signs, seed=part.samples.start or 0))
        return outputs, {f"{part.key}/{name}": output for name, output in recorder.take().items()}

    def in_fp64(
        self, tensors: list[dict[str, Tensor]], inputs: Inputs, targets: Tensor, parts: list[MicroBatch]
    ) -> Trace:
        inputs, targets = tree_map(lambda t: t.double() if t.is_floating_point() else t, (inputs, targets))
        return replace(self, model=copy.deepcopy(self.model).double()).trace(tensors, inputs, targets, parts, {})


def _with_random_signs(grad: Tensor, seed: int) -> Tensor:
    return grad * (2 * torch.randint(2, grad.shape, generator=torch.Generator().manual_seed(seed)) - 1)
