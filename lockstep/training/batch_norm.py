"""BatchNorm sees only the samples of its own pass, so a batch that is cut into parts is another training."""

from collections.abc import Collection

from lockstep.core.batch import BatchShard
from lockstep.core.errors import UserError
from lockstep.core.world import World
from lockstep.engines.sync_batch_norm import synchronize, training_batch_norms
from lockstep.precision.network import Network
from lockstep.training.setup import Setup


def settle_batch_norm(
    setup: Setup, network: Network, batch_sizes: Collection[int], micro_batch: int, world: World
) -> list[str]:
    """Synchronise it over the ranks. Gives a note if micro-batches or replicas leave it less than a batch."""
    layers = training_batch_norms(network.model)
    if not (layers and setup.trains):
        return []
    seen = micro_batch
    # A layout defines what each replica sees, and the reference of a parity check normalises by rank.
    is_wanted = setup.sync_batchnorm is True or (setup.sync_batchnorm and not (setup.layout or setup.capture))
    if is_wanted and (world.size > 1 or setup.layout):
        if setup.size > 1 or setup.layout or setup.capture:
            raise UserError(
                "BatchNorm can be synchronised only for one model, without a layout and outside a parity check. "
                "To normalise over each rank's own samples, which is another training, add train.sync_batchnorm=false."
            )
        _check_every_pass_has_samples(batch_sizes, micro_batch, world)
        synchronize(network, layers, world)
        seen *= world.size
    whole = min(setup.batch_size, max(batch_sizes))
    return [f"BatchNorm normalises over {seen} samples at a time, of a batch of {whole}."] if seen < whole else []


def _check_every_pass_has_samples(batch_sizes: Collection[int], micro_batch: int, world: World) -> None:
    """A rank that has run out borrows a sample, which must not count in the statistics."""
    for size in batch_sizes:
        last_rank = BatchShard(size, World(world.size - 1, world.size))
        if not all(share for _, share in last_rank.micro_batches(micro_batch)):
            raise UserError(
                f"To synchronise BatchNorm every rank needs samples in every pass, and a batch of {size} leaves one "
                "without. Add train.drop_last=true, choose another train.batch_size, or add train.sync_batchnorm=false."
            )
