"""The seam between the loop and whatever executes a step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.batch import Batch, Inputs

Predict = Callable[[Inputs], Tensor]  # every member's outputs for the same inputs
BY_REPLICA = "replicas/"  # before the name of a weight that has a row for every replica of a layout
MODEL_STATE = "serialized/model"  # in a state, if the model has any outside its tensors


class Engine(Protocol):
    """Trains one or more members. Every tensor that it gives or takes has the member axis first, even for one.

    With several ranks, all call the same methods in the same order, and get the same state.
    """

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        """Make update number `step`, counting from 1. With `observe`, return its metrics by name.

        An engine that captures adds each `gradient/<weight>`, unscaled and not yet clipped, and this rank's
        `output/<micro-batch>/<layer>`.
        """

    def predictor(self) -> Predict:
        """Valid until the next step. Calling it changes nothing, and needs no other rank."""

    def diverged_at(self) -> Tensor:
        """The step at which each member diverged and was frozen, or 0."""

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        """Replay the step at which a member diverged, and say where it first went wrong, if it did on this rank."""

    def weights(self) -> dict[str, Tensor]:
        """The weights that predictions use, in fp32, under the plain model's names."""

    def state(self) -> dict[str, Tensor]:
        """All that a resume needs, in a form that every engine shares. The tensors may be the live ones."""

    def load(self, state: dict[str, Tensor]) -> None:
        """Take back what `state` gave."""


def one_member(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach()[None] for name, tensor in tensors.items()}


def concatenate(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join states or weights along the member axis. What a part lacks is zero, and serialized bytes are padded."""
    sizes = [len(next(iter(part.values()))) for part in parts]
    joined = {}
    for name, like in {name: tensor for part in parts for name, tensor in part.items()}.items():
        rows = [
            part[name].to_dense() if name in part else like.new_zeros(size, *like.shape[1:])
            for part, size in zip(parts, sizes, strict=True)
        ]
        if "serialized" in name and like.dtype == torch.uint8:
            longest = max(row.shape[-1] for row in rows)
            rows = [F.pad(row, (0, longest - row.shape[-1])) for row in rows]
        joined[name] = torch.cat([row.to(like.device) for row in rows])
    return joined
