"""The replicas of one rank, as a stack: handing out their data and their shards, and adding up what they return."""

import torch
from torch import Tensor, nn

from lockstep.core.world import World
from lockstep.replicas.layout import Layout, check_shapes, is_sharded, micro_batch, per_rank, shards_of, slices_of


class LocalReplicas:
    def __init__(self, layout: Layout, world: World) -> None:
        self.layout = layout
        self.world = world
        self.count = per_rank(layout, world.size)
        self.own = slice(world.rank * self.count, (world.rank + 1) * self.count)
        self.divisor = layout.replicas * layout.accumulate if layout.reduction == "mean" else 1

    def deal(self, batch: Tensor) -> Tensor:
        """Deal a call's samples to the replicas, as [iterations, micro-batches, local replicas, samples, ...]."""
        layout = self.layout
        cut = batch.unflatten(0, (layout.iterations, layout.accumulate, -1, micro_batch(layout, len(batch))))
        return cut[:, :, slices_of(layout)[self.own]]

    def shards(self, name: str) -> list[int]:
        return shards_of(self.layout, name)[self.own]

    def spread(self, name: str, weight: Tensor) -> Tensor:
        """Give each local replica its row of a weight. The backward pass then sums each group's gradients."""
        return weight[self.shards(name)] if is_sharded(self.layout, name) else weight.expand(self.count, *weight.shape)

    def group_sums(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sum the local replicas' rows within each group, over all ranks, into [groups, ...]."""
        sums = []
        for name, each in rows.items():
            total = each.new_zeros(max(shards_of(self.layout, name)) + 1, *each.shape[1:])
            sums.append(total.index_add_(0, torch.tensor(self.shards(name), device=each.device), each))
        return dict(zip(rows, self.world.sum_all(sums), strict=True))

    def by_group(self, name: str, rows: Tensor) -> Tensor:
        """From a row for every replica of every rank, rebuild the tensor as the model holds it."""
        shards = shards_of(self.layout, name)
        return rows[[shards.index(g) for g in range(max(shards) + 1)]] if is_sharded(self.layout, name) else rows[0]

    def returned(self, outputs: Tensor) -> Tensor:
        """Pick from [iterations, micro-batches, ...] the outputs that the layout asks for, along one axis."""
        mode = self.layout.outputs
        if isinstance(mode, int):
            return outputs[mode - 1 :: mode].flatten(0, 1)
        every = outputs.flatten(0, 1)
        return every if mode == "all" else every[-1:] if mode == "final" else every.sum(0, keepdim=True)


def loss_metrics(returned: Tensor) -> dict[str, Tensor]:
    """Name the losses [replicas, iterations] of one call for the log."""
    metrics = {"train/loss": returned.mean()}
    for replica, own in enumerate(returned):
        metrics |= {f"replica/{replica}/loss{f'/{i}' if len(own) > 1 else ''}": loss for i, loss in enumerate(own)}
    return metrics


def as_one_replica(model: nn.Module, layout: Layout, replica: int) -> nn.Module:
    """Leave each sharded parameter of `model` with the shard of this replica."""
    check_shapes(layout, {name: weight.shape for name, weight in model.named_parameters()})
    for name, weight in model.named_parameters():
        if is_sharded(layout, name):
            weight.data = weight.data[shards_of(layout, name)[replica]].clone()
    return model
