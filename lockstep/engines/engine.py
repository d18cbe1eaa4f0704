"""The seam between the loop and whatever executes a step, and the engines that only pass calls on to others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor, nn

from lockstep.core.batch import Batch, BatchShard, Inputs
from lockstep.core.pieces import Divided
from lockstep.core.serialization import deserialize, serialize
from lockstep.core.trees import select, tree_map
from lockstep.core.world import World
from lockstep.modules.attributes import ExtraState, write_extra_state
from lockstep.optim.scheduled import Schedule
from lockstep.precision.context import Clock
from lockstep.tasks.task import Task

Predict = Callable[[Inputs], Any]  # every member's outputs for the same inputs: a tensor, or a tuple of them
BY_REPLICA = "replicas/"  # before the name of a weight that has a row for every replica of a layout
DELAYED_SCALES = "history/scales"  # in a state, under delayed FP8 scaling
MODEL_STATE = "serialized/model"  # in a state, if the model has any outside its tensors
ABSENT = "absent/"  # before the name of a metric that only some members have, with a flag for each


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
