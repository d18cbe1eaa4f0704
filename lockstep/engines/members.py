"""Engines that are made of others: members that take turns, and members that are divided among the ranks."""

from collections.abc import Sequence

import safetensors.torch
import torch
from torch import Tensor

from lockstep.core.batch import Batch, BatchShard, Inputs
from lockstep.core.trees import select
from lockstep.core.world import World
from lockstep.engines.engine import Engine, Predict, concatenate

ABSENT = "absent/"  # before the name of a metric that only some members have, with a flag for each


class InTurnEngine(Engine):
    """Each member has an engine of its own. This takes any model, and each member equals its solo run."""

    def __init__(self, members: Sequence[Engine]) -> None:
        self._members = members
        self._retired: set[int] = set()

    def retire(self, members: range) -> None:
        self._retired.update(members)

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        idle = {"train/loss": torch.full((1,), torch.nan)} if observe else {}
        metrics = [
            idle if k in self._retired else member.step(batch.only(k), step, observe)
            for k, member in enumerate(self._members)
        ]
        joined = {}
        for name, like in {name: value for own in metrics for name, value in own.items()}.items():
            absent = [name not in own or own[name].shape != like.shape for own in metrics]
            blank = torch.full_like(like, torch.nan, dtype=torch.float32)
            joined[name] = torch.cat(
                [blank if gone else own[name].to(like.device) for own, gone in zip(metrics, absent, strict=True)]
            )
            if any(absent) and name.startswith(("output/", "gradient/")):
                joined[ABSENT + name] = torch.tensor(absent)
        return joined

    def predictor(self) -> Predict:
        predictors = [member.predictor() for member in self._members]
        return lambda inputs: torch.cat([predict(inputs) for predict in predictors])

    def diverged_at(self) -> Tensor:
        return torch.cat([member.diverged_at() for member in self._members])

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        return self._members[member].find_nonfinite(0, batch.only(member), step)

    def weights(self) -> dict[str, Tensor]:
        return concatenate([member.weights() for member in self._members])

    def state(self) -> dict[str, Tensor]:
        return concatenate([member.state() for member in self._members])

    def load(self, state: dict[str, Tensor]) -> None:
        for k, member in enumerate(self._members):
            member.load(select(state, slice(k, k + 1)))


def own_members(count: int, world: World) -> range:
    """The ranks' shares differ by one member at most."""
    return range(count)[BatchShard(count, world).samples]


class MemberParallelEngine(Engine):
    """To its caller, an engine of all the members, in one process. But every rank must make every call, alike.

    Each rank trains its own members on whole batches, and is given only their rows. No gradient travels: the ranks
    talk only to log, score and save, and through their hosts.
    """

    def __init__(self, own: Engine, members: range, world: World) -> None:
        self._own = own
        self._members = members
        self._world = world

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        metrics = self._own.step(batch, step, observe)
        return self._joined(metrics) if observe else {}

    def retire(self, members: range) -> None:
        first = self._members.start
        self._own.retire(range(members.start - first, members.stop - first))

    def predictor(self) -> Predict:
        predict_own = self._own.predictor()

        def predict(inputs: Inputs) -> Tensor:
            outputs = predict_own(inputs)
            return self._joined({"outputs": outputs})["outputs"].to(outputs.device)

        return predict

    def diverged_at(self) -> Tensor:
        return self._joined({"steps": self._own.diverged_at()})["steps"]

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        cause = self._own.find_nonfinite(self._members.index(member), batch, step) if member in self._members else None
        return next(filter(None, self._world.gather(cause)), None)

    def weights(self) -> dict[str, Tensor]:
        return self._joined(self._own.weights())

    def state(self) -> dict[str, Tensor]:
        return self._joined(self._own.state())

    def load(self, state: dict[str, Tensor]) -> None:
        self._own.load(select(state, slice(self._members.start, self._members.stop)))

    def _joined(self, own: dict[str, Tensor]) -> dict[str, Tensor]:
        """Every rank's rows, on the host."""
        dense = {name: tensor.detach().to_dense() for name, tensor in own.items()}
        copies = {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in dense.items()}
        parts = []
        for names, content in self._world.gather((list(own), safetensors.torch.save(copies))):
            tensors = safetensors.torch.load(content)
            parts.append({name: tensors[name] for name in names})
        return concatenate(parts)
