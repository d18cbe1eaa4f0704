"""A torch optimizer under ZeRO-0, where a rank's flat piece of a tensor is all of it."""

from collections.abc import Mapping

from torch import Tensor

from lockstep.core.pieces import Divided, joined
from lockstep.optim.scheduled import OPTIMIZER_STATE, ScheduledOptimizer


class UndividedOptimizer(ScheduledOptimizer):
    def step_on(
        self,
        weights: Mapping[str, Tensor],
        grads: Mapping[str, Tensor],
        factor: Tensor | float,
        skip: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The parameters get their own memory back afterwards, since the engine writes to that."""
        own = {name: self.parameters[name].data for name in weights}
        stepped = super().step_on(self._shaped(weights), self._shaped(grads), factor, skip)
        self.point_at(own)
        return _flat(stepped)

    def evaluation_weights(self) -> dict[str, Tensor]:
        return _flat(super().evaluation_weights())

    def load_divided(self, state: Mapping[str, Divided]) -> None:
        """Like `load`, with the member axis still first."""
        paths = [path for path in state if path.startswith(("moments/", OPTIMIZER_STATE))]
        self.load({path: joined(state[path])[0] for path in paths})

    def _shaped(self, pieces: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: piece.view_as(self.parameters[name]) for name, piece in pieces.items()}


def _flat(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.reshape(-1) for name, tensor in tensors.items()}
