"""What an engine's step must compute, worked out by plain eager PyTorch on the CPU, a piece at a time."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lockstep.core.batch import BatchShard
from lockstep.core.world import World
from lockstep.modules.calling import Signature
from lockstep.modules.info import named_tensors
from lockstep.parity.traces import Trace, trace
from lockstep.replicas.layout import Layout, is_sharded, micro_batch, shards_of, slices_of
from lockstep.tasks.task import Objective


class Piece(NamedTuple):
    """Samples that go through the model together, and so share BatchNorm's statistics."""

    key: str  # the rank or the replica, and the micro-batch
    samples: slice
    replica: int = 0


def pieces_by_rank(total: int, most: int, world: World) -> Iterator[Piece]:
    for rank in range(world.size):
        share = BatchShard(total, World(rank, world.size))
        for index, (cut, weight) in enumerate(share.cuts(most)):
            if weight:
                samples = slice(share.samples.start + cut.start, share.samples.start + cut.stop)
                yield Piece(f"{rank}.{index}", samples)


def pieces_by_replica(total: int, layout: Layout) -> Iterator[Piece]:
    size, slices = micro_batch(layout, total), slices_of(layout)
    for index in range(layout.accumulate):
        for replica, own in enumerate(slices):
            start = (index * (max(slices) + 1) + own) * size
            yield Piece(f"{replica}.{index}", slice(start, start + size), replica)


@dataclass(frozen=True)
class Reference:
    model: nn.Module  # as one replica has it; its tensors are replaced for every piece
    signature: Signature
    objective: Objective
    layout: Layout | None = None

    def trace(
        self,
        tensors: list[dict[str, Tensor]],
        inputs: Tensor,
        targets: Tensor,
        pieces: list[Piece],
        along: dict[str, Tensor],
    ) -> Trace:
        """`tensors` has each replica's. A sharded weight's gradient has a row for each shard."""
        layout, own = self.layout, named_tensors(self.model)
        loss, size = torch.zeros(()), 0.0
        outputs: dict[str, Tensor] = {}
        gradients: dict[str, Tensor] = {}
        for piece in pieces:
            for name, tensor in own.items():
                tensor.detach().copy_(tensors[piece.replica].get(name, tensor))
            x, y = inputs[piece.samples], targets[piece.samples]
            part = trace(self.model, partial(self._loss, x, y), along, piece.key)
            share = 1 / len(pieces) if layout else len(x) / len(inputs)
            loss, size, outputs = loss + share * part.loss, size + share * part.loss_size, outputs | part.outputs
            for name, grad in part.gradients.items():
                if layout and is_sharded(layout, name):
                    shards = torch.tensor(shards_of(layout, name))
                    grad = torch.stack([grad * (shard == shards[piece.replica]) for shard in shards.unique()])
                gradients[name] = gradients.get(name, 0) + grad * (1 if layout and layout.reduction == "sum" else share)
        return Trace(loss, outputs, gradients, size)

    def in_fp64(self, tensors: list[dict[str, Tensor]], inputs: Tensor, targets: Tensor, pieces: list[Piece]) -> Trace:
        arguments = tuple((shape, dtype.replace("float32", "float64")) for shape, dtype in self.signature.arguments)
        signature = Signature(arguments, self.signature.output)
        twin = Reference(copy.deepcopy(self.model).double(), signature, self.objective, self.layout)
        return twin.trace(tensors, inputs.double(), targets.double(), pieces, {})

    def _loss(self, inputs: Tensor, targets: Tensor, model: nn.Module) -> tuple[Tensor, float]:
        outputs = self.signature.call(model, inputs.clone())
        summed = self.objective.output_shape is None
        return self.objective.loss(outputs, targets), self.objective.loss(
            outputs.abs(), targets
        ).item() if summed else 0
