"""An engine that is made of others: for members that take turns, and for those that are divided among the ranks."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from safetensors.torch import load, save
from torch import Tensor

from lockstep.core.batch import Batch, BatchShard
from lockstep.core.trees import select, tree_map
from lockstep.core.world import World
from lockstep.engines.engine import Engine, Predict, concatenate

ABSENT = "absent/"  # before the name of a metric that only some members have, with a flag for each


def own_members(count: int, world: World) -> range:
    """The ranks' shares differ by one member at most."""
    return range(count)[BatchShard(count, world).samples]


class JoinedEngine(Engine):
    """To its caller, an engine of all the members. Every rank must make every call, alike.

    A rank has one engine for all its members, or one for each. Those take turns, which suits any model.
    """

    def __init__(self, engines: Sequence[Engine], members: range, world: World) -> None:
        """The ranks of `world` divide the members, and a batch has only the rows of this one's. No gradient travels."""
        self._engines = engines
        self._size = len(members) // len(engines)
        self._members = members
        self._world = world
        self._retired: set[int] = set()

    def _parts(self, batch: Batch) -> Iterator[tuple[Engine, range, Batch]]:
        for k, engine in enumerate(self._engines):
            members = self._members[k * self._size : (k + 1) * self._size]
            yield engine, members, batch.only(k) if self._size == 1 else batch

    def _of_all_ranks(self, own: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
        """Those of other ranks come through the hosts."""
        if self._world.size == 1:
            return own
        copy = partial(Tensor.to, device="cpu", copy=True, memory_format=torch.contiguous_format)
        sent = [(list(part), save({name: copy(t.detach().to_dense()) for name, t in part.items()})) for part in own]
        received = [(names, load(content)) for parts in self._world.gather(sent) for names, content in parts]
        return [{name: tensors[name] for name in names} for names, tensors in received]

    def _joined(self, own: list[Tensor]) -> Tensor:
        parts = self._of_all_ranks([{"rows": rows} for rows in own])
        return torch.cat([part["rows"] for part in parts]).to(own[0].device)

    def retire(self, members: range) -> None:
        self._retired.update(members)

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        idle = {"train/loss": torch.full((self._size,), torch.nan)} if self._retired else {}
        metrics = [
            idle if self._retired.issuperset(members) else engine.step(own, step, observe)
            for engine, members, own in self._parts(batch)
        ]
        return _with_gaps(self._of_all_ranks(metrics)) if observe else {}

    def predictor(self) -> Predict:
        predictors = [engine.predictor() for engine in self._engines]
        return lambda inputs: tree_map(lambda *own: self._joined([*own]), *(predict(inputs) for predict in predictors))

    def diverged_at(self) -> Tensor:
        return self._joined([engine.diverged_at() for engine in self._engines])

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        cause = None
        for engine, members, own in self._parts(batch):
            if member in members:
                cause = engine.find_nonfinite(members.index(member), own, step)
        return next(filter(None, self._world.gather(cause)), None)

    def weights(self) -> dict[str, Tensor]:
        return concatenate(self._of_all_ranks([engine.weights() for engine in self._engines]))

    def state(self) -> dict[str, Tensor]:
        return concatenate(self._of_all_ranks([engine.state() for engine in self._engines]))

    def load(self, state: dict[str, Tensor]) -> None:
        for engine, first in zip(self._engines, self._members[:: self._size], strict=True):
            engine.load(select(state, slice(first, first + self._size)))


def _with_gaps(metrics: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Join the engines' metrics, with NaN where one lacks a metric, or has it in another shape."""
    sizes = [len(own["train/loss"]) for own in metrics]
    joined = {}
    for name, like in {name: value for own in metrics for name, value in own.items()}.items():
        absent = [name not in own or own[name].shape[1:] != like.shape[1:] for own in metrics]
        blank = partial(torch.full, fill_value=torch.nan, device=like.device)
        rows = zip(metrics, sizes, absent, strict=True)
        joined[name] = torch.cat(
            [blank((size, *like.shape[1:])) if gone else own[name].to(like.device) for own, size, gone in rows]
        )
        if any(absent) and name.startswith(("output/", "gradient/")):
            joined[ABSENT + name] = torch.tensor(absent).repeat_interleave(torch.tensor(sizes))
    return joined
