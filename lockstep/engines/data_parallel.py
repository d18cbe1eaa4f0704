"""What the ranks that divide a batch add up.

One model's gradients go through torch's DistributedDataParallel, with its buckets and its overlap. That hooks into
`.grad`, which neither a stack nor an FP8 gradient has, so those travel after the passes, with the loss and the buffers.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from lockstep.core.batch import BatchShard
from lockstep.core.errors import UserError
from lockstep.core.trees import leaves, tree_map
from lockstep.core.world import World
from lockstep.engines.step import Gradients, MicroBatch, Observed
from lockstep.precision.storage import Packed, Stored, sum_fp8, zero_gradient
from lockstep.precision.wrapper import PrecisionWrapper


class BufferAverage:
    """Makes running statistics their mean over the ranks. The ranks add up changes, so constants keep their bits."""

    def __init__(self, named_buffers: Callable[[], Iterable[tuple[str, Tensor]]], share: float) -> None:
        """Create it before the passes. `share` is this rank's, of the mean."""
        self._named_buffers = named_buffers
        self._share = share
        self._before = {name: buffer.clone() for name, buffer in self._floats().items()}
        self._kept: dict[str, Tensor] = {}  # after the passes
        self._new: dict[str, Tensor] = {}

    def _floats(self) -> dict[str, Tensor]:
        return {name: b for name, b in self._named_buffers() if b.is_floating_point() and not b.is_sparse}

    def _change(self, buffer: Tensor, before: Tensor) -> Tensor:
        return torch.where(buffer == before, 0, (buffer - before) * self._share)

    def changes(self) -> list[Tensor]:
        """This rank's terms. They are zero for a buffer that a pass has resized."""
        for name, buffer in self._floats().items():
            is_kept = name in self._before and buffer.shape == self._before[name].shape
            (self._kept if is_kept else self._new)[name] = buffer
        return [
            self._change(self._kept[name], before) if name in self._kept else torch.zeros_like(before)
            for name, before in self._before.items()
        ]

    def apply(self, sums: Sequence[Tensor]) -> None:
        for (name, before), change in zip(self._before.items(), sums, strict=True):
            if name in self._kept:
                # Where a running minimum has left its initial infinity, there is no change to add.
                self._kept[name].copy_(torch.where(change.isfinite(), before + change, self._kept[name]))

    def average_new(self, world: World) -> None:
        """Average the buffers that a pass has created or resized, where the ranks agree on their shapes."""
        everywhere = world.gather({n: b.shape for n, b in self._new.items()}) if world.any(bool(self._new)) else []
        for name, buffer in self._new.items():
            if all(shapes.get(name) == buffer.shape for shapes in everywhere):
                first = world.broadcast(buffer)
                buffer.copy_(first + world.sum(self._change(buffer, first)))


@torch.no_grad()
def all_reduce(
    gradients: Gradients,
    weights: Mapping[str, Stored],
    buffers: BufferAverage,
    world: World,
    summed: Mapping[str, Any] = {},
) -> Gradients:
    """The whole batch's loss, count and amaxes, and the gradients of those `weights` that some rank has reached.

    Any tensor may have the member axis first. All that is in fp32 travels in one message, with the buffers' changes
    and without the gradients that have been `summed` already.
    """
    grads, observed = gradients
    unsent = [name for name in weights if name not in summed]
    filled = {name: grads[name] if name in grads else zero_gradient(weights[name]) for name in unsent}
    plain = {name: grad.to_dense() for name, grad in filled.items() if isinstance(grad, Tensor)}
    packed = {name: grad for name, grad in filled.items() if isinstance(grad, Packed)}
    flags = [torch.tensor([name in grads for name in weights]).to(observed.loss, non_blocking=True)] if weights else []
    counted = torch.zeros_like(observed.loss) + observed.counted
    terms: Any = (observed.loss, counted, flags, plain, buffers.changes(), observed.numbers)
    sums = iter(world.sum_all(leaves(terms)))
    loss, count, flags, totals, changes, numbers = tree_map(lambda _: next(sums), terms)
    buffers.apply(changes)
    readings = [world.max(torch.cat(observed.readings, -3).amax(-3, keepdim=True))] if observed.readings else []
    if packed:
        totals |= zip(packed, sum_fp8(list(packed.values()), world), strict=True)
    totals |= summed
    if len(grads) < len(weights):  # only then must the host wait for the answer
        totals = {name: totals[name] for name, ranks in zip(weights, flags[0].tolist(), strict=True) if ranks}
    return Gradients(totals, Observed(loss, count, readings, observed.activations, numbers))


class DataParallel:
    """Sums the gradients, each of which already has its share of the batch. One that no rank has reached stays None.

    DDP's own search for unused parameters fails under reentrant checkpointing, and walks the graph in every pass. So
    this notes which parameters a pass has reached, and gives DDP a zero gradient for the others afterwards.
    """

    def __init__(self, network: PrecisionWrapper, world: World, overlap: bool = True) -> None:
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

    def gradients(
        self,
        passes: Callable[[Callable[[MicroBatch], Gradients]], Gradients],
        autograd: Callable[..., Gradients],
        stored: Mapping[str, Stored],
        shard: BatchShard,
    ) -> Gradients:
        """Make the `passes` of a step, and leave the whole batch's gradients where `autograd` does."""
        buffers = BufferAverage(self._network.model.named_buffers, shard.own / shard.total)
        packed, observed = passes(partial(self._micro_batch, autograd))
        trained = {name: w for name, w in self._weights.items() if w.requires_grad or w in self._in_buckets}
        own: Any = {name: w.grad for name, w in trained.items() if w not in self._without_gradient}
        summed = {name: w.grad for name, w in trained.items() if w in self._in_buckets}
        weights = trained | {name: stored[name] for name in self._network.packed}
        with torch.no_grad():
            totals, observed = all_reduce(Gradients(own | packed, observed), weights, buffers, self._world, summed)
            for name, weight in trained.items():
                total: Any = totals.pop(name, None)
                weight.grad = total if total is None or name in summed else torch.empty_like(weight).copy_(total)
            buffers.average_new(self._world)
            self._share_renormalised_rows()
        return Gradients(totals, observed)

    def _micro_batch(self, autograd: Callable[..., Gradients], part: MicroBatch) -> Gradients:
        """Only the last sends gradients."""
        self._reached.clear()
        with self._ddp.no_sync() if self._ddp and not part.is_last else nullcontext():
            gradients = autograd(part, self._ddp)
        if part.is_last:
            self._without_gradient = {weight for weight in self._weights.values() if weight.grad is None}
            self._complete_buckets([weight for weight in self._in_buckets if weight not in self._reached])
        return gradients

    def _complete_buckets(self, missed: list[nn.Parameter]) -> None:
        if not missed:
            return
        frozen = [weight.requires_grad_() for weight in missed if not weight.requires_grad]
        sparse = {table.weight for table in self._tables if table.sparse}
        zeros = [torch.zeros_like(w).to_sparse(1) if w in sparse else torch.zeros_like(w) for w in missed]
        torch.autograd.backward(missed, zeros)
        for weight in frozen:
            weight.requires_grad_(False)

    def _share_renormalised_rows(self) -> None:
        """With `max_norm`, a forward pass shrinks the rows that it looks up, which differ between the ranks."""
        for table in self._tables:
            if table.max_norm is not None:
                table.weight.copy_(self._world.max(-table.weight.abs()).copysign(table.weight))

    @torch.no_grad()
    def check_in_step(self) -> None:
        """Refuse to save one rank's weights for all, if the ranks have come to differ."""
        if not self._weights:  # a storage level has taken them all
            return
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
