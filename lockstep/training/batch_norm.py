"""BatchNorm sees only the samples of its own pass, so a batch that is cut into parts is another training."""

from collections.abc import Collection

from torch import nn

from lockstep.core.batch import BatchShard
from lockstep.core.errors import UserError
from lockstep.core.world import World
from lockstep.engines.sync_batch_norm import synchronize, training_batch_norms
from lockstep.training.setup import Setup


def settle_batch_norm(
    setup: Setup, model: nn.Module, batch_sizes: Collection[int], micro_batch: int, world: World
) -> list[str]:
    """Synchronise it over the ranks if that is asked for, and warn if it still sees less than a batch."""
    layers = training_batch_norms(model)
    if not (layers and setup.trains):
        return []
    seen = micro_batch
    can_synchronize = setup.size == 1 and not (setup.layout or setup.shard)
    if setup.sync_batchnorm and (world.size > 1 or setup.layout):
        if not can_synchronize or setup.capture:
            raise UserError(
                "train.sync_batchnorm is for one model under engine=ddp, without a layout, and not for a parity check, "
                "whose reference normalises by rank. Set it to false."
            )
        _check_every_pass_has_samples(batch_sizes, micro_batch, world)
        for layer in layers:
            synchronize(layer, world)
        seen *= world.size
    whole = min(setup.batch_size, max(batch_sizes))
    if seen >= whole:
        return []
    fixes = ["train.accumulate=1"] if setup.accumulate > 1 else []
    if setup.layout and setup.layout.replicas > 1:
        fixes.append("no layout")
    elif world.size > 1 and not setup.sync_batchnorm:
        fixes.append("train.sync_batchnorm=true" if can_synchronize else "one process")
    return [
        f"BatchNorm normalises over {seen} samples at a time, and not over the batch of {whole}, so this is not the "
        f"same training. For that, use {' and '.join(fixes)}."
    ]


def _check_every_pass_has_samples(batch_sizes: Collection[int], micro_batch: int, world: World) -> None:
    """A rank that has run out borrows a sample, which must not count in the statistics."""
    for size in batch_sizes:
        last_rank = BatchShard(size, World(world.size - 1, world.size))
        if not all(share for _, share in last_rank.micro_batches(micro_batch)):
            raise UserError(
                f"With train.sync_batchnorm every rank needs samples in every pass, and a batch of {size} leaves one "
                "without. Add train.drop_last=true, or choose another train.batch_size."
            )
