"""Members that take turns, each in an engine of its own. This takes any model, and each member equals its solo run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.core.batch import Batch
from lockstep.core.trees import select
from lockstep.engines.engine import Engine, Predict, concatenate

ABSENT = "absent/"  # before the name of a metric that only some members have, with a flag for each


class InTurnEngine:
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
