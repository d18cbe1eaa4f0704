"""One model on several ranks, through torch's DistributedDataParallel with its buckets and its overlap."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from lockstep.core.batch import BatchShard
from lockstep.core.errors import UserError
from lockstep.core.world import World
from lockstep.engines.all_reduce import BufferAverage, all_reduce_observed
from lockstep.engines.step import Observed
from lockstep.precision.network import Network


class DataParallel:
    """Sums the gradients, each of which already has its share of the batch. One that no rank has reached stays None.

    DDP's own search for unused parameters fails under reentrant checkpointing, and walks the graph in every pass. So
    this notes which parameters a pass has reached, and gives DDP a zero gradient for the others afterwards.
    """

    def __init__(self, network: Network, world: World, overlap: bool = True) -> None:
        """Without `overlap` all gradients travel after the passes, as those of weights that are unfrozen later do."""
        self._network = network
        self._world = world
        self._weights = dict(network.model.named_parameters())
        self._in_buckets = dict.fromkeys(
            weight for weight in self._weights.values() if weight.requires_grad and overlap
        )
        self._tables = [m for m in network.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        self._reached: set[Tensor] = set()  # in the last pass
        self._without_gradient: set[Tensor] = set()  # on this rank, after all the passes of a step
        for weight in self._weights.values():  # in case the constructor drew from a generator that no seed reaches
            weight.detach().copy_(world.broadcast(weight.detach()))
        for weight in self._in_buckets:
            weight.register_post_accumulate_grad_hook(self._reached.add)
        self._ddp = DistributedDataParallel(network, init_sync=False) if overlap else None
        if self._ddp:
            self._ddp.broadcast_buffers = False  # they are averaged instead
            self._ddp.register_comm_hook(None, _sum_bucket)
        self.forward = self._ddp or network

    @contextmanager
    def micro_batch(self, first: bool, last: bool) -> Iterator[None]:
        """Around a forward and backward pass. Only that of the last micro-batch sends gradients."""
        if first:
            self._buffers = BufferAverage(dict(self._network.model.named_buffers()))
        self._reached.clear()
        with self._ddp.no_sync() if self._ddp and not last else nullcontext():
            yield
        if last:
            self._without_gradient = {weight for weight in self._weights.values() if weight.grad is None}
            self._complete_buckets([weight for weight in self._in_buckets if weight not in self._reached])

    def _complete_buckets(self, missed: list[nn.Parameter]) -> None:
        if not missed:
            return
        frozen = [weight.requires_grad_() for weight in missed if not weight.requires_grad]
        sparse = {table.weight for table in self._tables if table.sparse}
        zeros = [torch.zeros_like(w).to_sparse(1) if w in sparse else torch.zeros_like(w) for w in missed]
        torch.autograd.backward(missed, zeros)
        for weight in frozen:
            weight.requires_grad_(False)

    @torch.no_grad()
    def finish(self, observed: Observed, shard: BatchShard) -> Observed:
        """Bring together all else that the passes of a step have left on each rank."""
        share = shard.own / shard.total
        buffers = dict(self._network.model.named_buffers())
        others = [w for w in self._weights.values() if w.requires_grad and w not in self._in_buckets]
        weights = [*self._in_buckets, *others]
        flags = [weight not in self._without_gradient for weight in weights]
        terms = [
            torch.tensor(flags).to(observed.loss, non_blocking=True),
            *(torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense() for weight in others),
            *self._buffers.changes(buffers, share),
        ]
        observed, (reached, *sums) = all_reduce_observed(observed, terms, self._world)
        for weight, total in zip(others, sums, strict=False):
            weight.grad = torch.empty_like(weight).copy_(total)
        self._buffers.apply(buffers, sums[len(others) :])
        self._buffers.average_new(buffers, share, self._world)
        if not all(flags):  # only then must the host wait for the answer
            for weight, ranks in zip(weights, reached.tolist(), strict=True):
                weight.grad = weight.grad if ranks else None
        self._share_renormalised_rows()
        return observed

    def _share_renormalised_rows(self) -> None:
        """With `max_norm`, a forward pass shrinks the rows that it looks up, which differ between the ranks."""
        for table in self._tables:
            if table.max_norm is not None:
                table.weight.copy_(self._world.max(-table.weight.abs()).copysign(table.weight))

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
