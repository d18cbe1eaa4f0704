"""Members that are divided among the ranks. Each rank trains its own on whole batches, and no gradient travels."""

import safetensors.torch
import torch
from torch import Tensor

from lockstep.core.batch import Batch, BatchShard, Inputs
from lockstep.core.trees import select
from lockstep.core.world import World
from lockstep.engines.engine import Engine, Predict, concatenate, retire


def own_members(count: int, world: World) -> range:
    """The ranks' shares differ by one member at most."""
    return range(count)[BatchShard(count, world).samples]


class MemberParallelEngine:
    """To its caller, an engine of all the members, in one process. But every rank must make every call, alike.

    A batch has the rows of this rank's members. The ranks talk only to log, score and save, and through their hosts.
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
        retire(self._own, range(members.start - first, members.stop - first))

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
