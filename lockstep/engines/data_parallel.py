"""One model on several ranks, through torch's DistributedDataParallel with its buckets and its overlap."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from lockstep.core.batch import BatchShard
from lockstep.core.errors import UserError
from lockstep.core.world import World
from lockstep.engines.all_reduce import BufferAverage, all_reduce_observed
from lockstep.engines.backward import Observed
from lockstep.precision.network import Network


class DataParallel:
    """Sums the gradients, each of which already has its share of the batch. One that no rank has reached stays None.

    DDP's own search for unused parameters fails under reentrant checkpointing, and walks the graph in every pass. So
    this notes which parameters a pass has reached, and gives the others a zero gradient afterwards.
    """

    def __init__(self, network: Network, world: World) -> None:
        self._network = network
        self._world = world
        self._weights = {name: weight for name, weight in network.model.named_parameters() if weight.requires_grad}
        self._sparse = {
            m.weight for m in network.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse
        }
        self._reached: set[Tensor] = set()
        self._unreached: list[bool] = []  # on this rank, in all the passes of a step
        for weight in self._weights.values():
            weight.register_post_accumulate_grad_hook(self._reached.add)
        self.forward = DistributedDataParallel(network, init_sync=False)
        self.forward.broadcast_buffers = False  # they are averaged instead
        self.forward.register_comm_hook(None, _sum_bucket)
        for weight in network.parameters():  # in case the constructor drew from a generator that no seed reaches
            weight.detach().copy_(world.first(weight.detach()))

    @contextmanager
    def micro_batch(self, first: bool, last: bool) -> Iterator[None]:
        """Around a forward and backward pass. Only that of the last micro-batch sends gradients."""
        if first:
            self._buffers = BufferAverage(dict(self._network.model.named_buffers()))
        if not last:
            with self.forward.no_sync():
                yield
            return
        self._reached.clear()
        yield
        self._unreached = [weight.grad is None for weight in self._weights.values()]
        if missed := [weight for weight in self._weights.values() if weight not in self._reached]:
            torch.autograd.backward(missed, [self._zero_gradient(weight) for weight in missed])

    def _zero_gradient(self, weight: Tensor) -> Tensor:
        return torch.zeros_like(weight).to_sparse(1) if weight in self._sparse else torch.zeros_like(weight)

    @torch.no_grad()
    def finish(self, observed: Observed, shard: BatchShard) -> Observed:
        """Bring together all else that the passes of a step have left on each rank."""
        reached = torch.tensor([not each for each in self._unreached]).to(observed.loss, non_blocking=True)
        changes = self._buffers.changes(dict(self._network.model.named_buffers()), shard.own / shard.total)
        observed, (reached, *changes) = all_reduce_observed(observed, [reached, *changes], self._world)
        self._buffers.apply(dict(self._network.model.named_buffers()), changes)
        if any(self._unreached):
            for weight, ranks in zip(self._weights.values(), reached.tolist(), strict=True):
                weight.grad = weight.grad if ranks else None
        self._share_renormalised_rows()
        return observed

    def _share_renormalised_rows(self) -> None:
        """With `max_norm`, a forward pass shrinks the rows that it looks up, which differ between the ranks."""
        for module in self._network.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                module.weight.copy_(self._world.max(-module.weight.abs()).copysign(module.weight))

    @torch.no_grad()
    def check_in_step(self) -> None:
        """Refuse to save one rank's weights for all, if the ranks have come to differ."""
        self._share_renormalised_rows()
        sums = torch.stack([weight.abs().sum().float().nan_to_num() for weight in self._weights.values()])
        apart = (self._world.max(sums) + self._world.max(-sums) > 1e-5 * self._world.max(sums)).tolist()
        if any(apart):
            raise UserError(
                f"The ranks hold different values of {list(self._weights)[apart.index(True)]}: the model or the "
                "optimizer changes it from a rank's own samples or random numbers. Train in one process."
            )


def _sum_bucket(_state: None, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
