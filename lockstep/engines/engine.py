"""The seam between the loop and whatever executes a step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.core.batch import Batch, Inputs
from lockstep.core.pieces import Divided
from lockstep.core.serialization import deserialize, serialize
from lockstep.core.world import World
from lockstep.modules.attributes import ExtraState, write_extra_state
from lockstep.optim.schedule import Schedule
from lockstep.precision.context import Clock
from lockstep.tasks.task import Task

Predict = Callable[[Inputs], Any]  # every member's outputs for the same inputs: a tensor, or a tuple of them
BY_REPLICA = "replicas/"  # before the name of a weight that has a row for every replica of a layout
DELAYED_SCALES = "history/scales"  # in a state, under delayed FP8 scaling
MODEL_STATE = "serialized/model"  # in a state, if the model has any outside its tensors


@dataclass(frozen=True)
class StepSettings:
    """What all members share."""

    task: Task
    micro_batch: int  # the most samples in one pass
    schedule: Schedule = field(default_factory=Schedule)
    ema: float | None = None
    reads_health: bool = True  # whether an observed step may make a further pass, for the readings of quantised layers
    health_every: int = 1  # steps
    last_step: int | None = None


class Limits(NamedTuple):
    """One member's gradient clipping and warm-up."""

    clip_norm: float | None = None
    warmup_steps: int = 0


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
        """Valid until the next step. Calling it changes nothing, and needs no other rank unless it is joint."""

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

    def own_weights(self) -> dict[str, Divided]:
        """`weights`, without gathering the tensors that the ranks shard."""
        return dict(self.weights())

    def own_state(self) -> dict[str, Divided]:
        """`state` in the same way. `load` takes that form too."""
        return dict(self.state())

    def retire(self, members: range) -> None:
        """Nothing will read these members again, so the engine may stop stepping them."""
        return


class PhasedEngine:
    """For a precision with phases: keeps its clock at the step that the engine is taking, or has last taken."""

    def __init__(self, engine: Engine, clock: Clock, updates_per_step: int) -> None:
        self._engine = engine
        self._clock = clock
        self._updates_per_step = updates_per_step  # which a layout's state counts

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        self._clock.enter(step)
        return self._engine.step(batch, step, observe)

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        phase = self._clock.phase
        self._clock.enter(step)
        try:
            return self._engine.find_nonfinite(member, batch, step)
        finally:
            self._clock.phase = phase

    def load(self, state: dict[str, Tensor]) -> None:
        self._engine.load(state)
        self._clock.enter(int(state["steps"].max()) // self._updates_per_step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


@dataclass(frozen=True)
class JointPredict:
    """The predictions of ranks that divide the weights, and so must make every pass together."""

    predict: Predict
    example: Inputs
    world: World

    def __call__(self, inputs: Inputs) -> Tensor:
        self.world.any(True)
        return self.predict(inputs)


def finish_predicting(predict: Predict) -> None:
    """Every rank calls this after its last prediction. If they are joint, it keeps pace until all have finished."""
    while isinstance(predict, JointPredict) and predict.world.any(False):
        predict.predict(predict.example)


def model_state(extra_state: ExtraState) -> dict[str, Tensor]:
    """A member's entry for what its model keeps outside its tensors. Most models need none."""
    return {MODEL_STATE: serialize(extra)} if (extra := extra_state.read()) else {}


def load_model_state(model: nn.Module, state: Mapping[str, Tensor], device: torch.device) -> None:
    """Give a model that entry of one member's state, if there is one."""
    if MODEL_STATE in state:
        write_extra_state(model, deserialize(state[MODEL_STATE]) or {}, device)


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
