"""One model's `torch.optim.Optimizer` for the whole training: its learning rate over time, and its checkpoint."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from lockstep.core.errors import UserError
from lockstep.core.serialization import deserialize, is_serializable, serialize
from lockstep.core.torch_private import bare_step
from lockstep.core.trees import under
from lockstep.modules.tensors import swapped
from lockstep.optim.groups import MakeOptimizer, read_groups
from lockstep.optim.lamb import Lamb
from lockstep.optim.muon import Muon
from lockstep.optim.rules import LAMB_STATISTICS, AdamRule, LambRule, SgdRule

_USUAL_COOLDOWN = 0.2
MakeScheduler = Callable[[torch.optim.Optimizer], LRScheduler]
OPTIMIZER_STATE = "serialized/optimizer"  # in a checkpoint, for an optimizer that has no rule


@dataclass(frozen=True)
class Schedule:
    """It is computed on the device, so that a skipped step needs no word from the host."""

    decay: Literal["constant", "cosine", "linear", "trapezoid"] = "constant"
    warmup: Literal["linear", "log"] | None = None
    updates: int = 1  # that the decay spans, the warm-up included
    cooldown: float | None = None  # the last share of them, over which a trapezoid falls

    @property
    def is_constant(self) -> bool:
        return self.decay == "constant" and self.warmup is None

    def factor(self, done: Tensor, warmup_steps: Tensor) -> Tensor:
        """What multiplies each group's rate in the update that follows `done` others.

        A decay would reach zero one update after the last.
        """
        factor = torch.ones_like(warmup_steps)
        if self.decay == "trapezoid":
            falling = (self.updates - warmup_steps).clamp(max=(self.cooldown or _USUAL_COOLDOWN) * self.updates)
            factor = ((self.updates - done) / falling.clamp(min=1)).clamp(max=1)
        elif self.decay != "constant":
            progress = (done - warmup_steps) / (self.updates - warmup_steps).clamp(min=1)
            factor = 1 - progress if self.decay == "linear" else (progress * (math.pi / 2)).cos().square()
        if self.warmup is None:
            return factor
        if self.warmup == "linear":
            ramp = (done + 1) / warmup_steps.clamp(min=1)
        else:  # DeepSpeed's WarmupLR, whose first update has rate 0
            ramp = (done + 1).log() / warmup_steps.clamp(min=2).log()
        return torch.where(done < warmup_steps, ramp, factor)

    def at(self, done: Tensor | int, warmup_steps: Tensor | int) -> Any:
        """`factor` wherever the count lies: a float for one on the host."""
        if self.is_constant:
            return 1.0
        if not isinstance(done, Tensor):
            return self.factor(*torch.tensor([done, warmup_steps], dtype=torch.float64)).item()
        if isinstance(warmup_steps, Tensor):
            return self.factor(done, warmup_steps)
        done = done.double()
        return self.factor(done, torch.full_like(done, warmup_steps)).float()


@dataclass(frozen=True)
class Schedulers:
    """A user's torch schedulers, by member, and the number of steps after which they are stepped."""

    by_member: Mapping[int, Any]
    every: int

    @property
    def need_scores(self) -> bool:
        return any(map(needs_score, self.by_member.values()))

    def after(self, step: int, scores: Callable[[int], Sequence[float]]) -> None:
        """`scores` gives every member's on the validation split, after a step."""
        if self.by_member and step % self.every == 0:
            found = scores(step) if self.need_scores else None
            for member, scheduler in self.by_member.items():
                scheduler.step(*[found[member]] if found else [])


def needs_score(scheduler: Any) -> bool:
    """Whether its `step` requires an argument, as that of ReduceLROnPlateau does."""
    first = next(iter(inspect.signature(scheduler.step).parameters.values()), None)
    return first is not None and first.default is first.empty and first.kind is first.POSITIONAL_OR_KEYWORD


class ScheduledOptimizer:
    """Wraps a torch optimizer: scales its rates by the schedule, and gives its state as named tensors."""

    def __init__(self, model: nn.Module, make: MakeOptimizer, scheduler: MakeScheduler | None = None) -> None:
        """A `scheduler` may change any of the optimizer's settings, so no update rule can then stand in for it."""
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.optimizer = cast(Any, make(model))
        names = {weight: name for name, weight in self.parameters.items()}
        if any(weight not in names for group in self.optimizer.param_groups for weight in group["params"]):
            raise UserError(
                f"{type(self.optimizer).__name__} was given a tensor that is no parameter of the model, so no "
                "checkpoint would hold it. Make it an nn.Parameter of the model."
            )
        self.scheduler: Any = scheduler(self.optimizer) if scheduler else None
        self.groups = None if self._schedulers() else read_groups(self.optimizer, names)
        self._rates = [group.get("lr") and float(group["lr"]) for group in self.optimizer.param_groups]
        self._bare_step = None if self.groups is None else bare_step(self.optimizer)
        self.in_place = False  # whether it steps the parameters that the passes use, or is lent weights for each step
        self.can_skip = False  # on the device, once it is fused
        self._has_modes = all(callable(getattr(self.optimizer, mode, None)) for mode in ("train", "eval"))
        if self._has_modes:
            self.optimizer.train()

    def _schedulers(self) -> list[Any]:
        """The one that was given, and those that the optimizer keeps for itself."""
        own = [value for value in vars(self.optimizer).values() if isinstance(value, LRScheduler)]
        return [self.scheduler, *own] if self.scheduler else own

    @property
    def peak_rate(self) -> float:
        """The largest of the groups' own rates, as they are now."""
        return max(float(group.get("lr") or 0) for group in self.optimizer.param_groups)

    @property
    def needs_closure(self) -> bool:
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    def hyperparameters(self) -> list[dict[str, float]]:
        """Each parameter group's hyperparameters, if update rules can stand in for the optimizer."""
        pairs = zip(self.groups or (), self.optimizer.param_groups, strict=False)
        return [own.rule.hyperparameters(group) for own, group in pairs]

    def work_in_place(self, fuses: bool = True) -> None:
        """It then takes torch's fused kernel, where the user has not chosen."""
        self.in_place = True
        if not fuses:
            return
        for own, group in zip(self.groups or (), self.optimizer.param_groups, strict=False):
            has_kernel = isinstance(own.rule, AdamRule | SgdRule)
            if isinstance(own.rule, SgdRule) and own.rule.momentum:  # on a CPU, stored runs have the unfused bits
                has_kernel = all(weight.is_cuda for weight in group["params"])
            is_open = "fused" in group and group["fused"] is group["foreach"] is None
            if has_kernel and is_open and all(map(_is_fusable, group["params"])):
                group["fused"] = True
        is_ours = type(self.optimizer) in (Lamb, Muon)
        self.can_skip = bool(self.groups) and all(
            all(map(_is_fusable, group["params"])) if is_ours else group.get("fused")
            for group in self.optimizer.param_groups
        )

    def step(
        self, factor: Tensor | float, closure: Callable[[], Tensor] | None = None, skip: Tensor | None = None
    ) -> None:
        """Step at each group's own rate times `factor`. If it `can_skip`, that and `skip` are read on the device."""
        # Between steps a group shows its own rate, which a scheduler of the user's may read and change.
        is_scaled = isinstance(factor, Tensor) or factor != 1
        scaled = [(group, group["lr"]) for group in self.optimizer.param_groups if is_scaled and group.get("lr")]
        for group, rate in scaled:
            group["lr"] = float(rate) * factor
        if skip is not None:
            self.optimizer.found_inf = skip.float()
            self._start_momenta()
        with torch.set_grad_enabled(not self._bare_step):
            (self._bare_step or self.optimizer.step)(*[closure] if closure else [])
        for group, rate in scaled:
            group["lr"] = rate

    def _start_momenta(self) -> None:
        """Fused SGD would leave a momentum undefined if it skips its first step, and cannot start one late."""
        for group in self.optimizer.param_groups:
            for weight in group["params"] if group.get("momentum") and group.get("fused") else ():
                if weight.grad is not None and "momentum_buffer" not in self.optimizer.state[weight]:
                    self.optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    def point_at(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            self.parameters[name].data = weight.detach()

    def statistics(self) -> dict[str, Tensor]:
        """LAMB's norms and trust ratios in the last step, by parameter."""
        states = {
            name: self.optimizer.state.get(self.parameters[name], {})
            for group in self.groups or ()
            if isinstance(group.rule, LambRule)
            for name in group.names
        }
        return {f"lamb/{name}/{key}": own[key] for name, own in states.items() for key in LAMB_STATISTICS if key in own}

    @torch.no_grad()
    def evaluation_weights(self) -> dict[str, Tensor]:
        """The weights to score and save, if the optimizer trains on others, as the schedule-free ones do.

        It switches on copies, since a switch back would round the weights that go on training.
        """
        if not self._has_modes:
            return {}
        trainable = {name: weight for name, weight in self.parameters.items() if weight.requires_grad}
        with swapped(trainable, {name: weight.clone() for name, weight in trainable.items()}):
            self.optimizer.eval()
            weights = {name: weight.clone() for name, weight in trainable.items()}
            self.optimizer.train()
        return weights

    def state(self) -> dict[str, Tensor]:
        """The state as named tensors: the moments where there are rules, or else the serialized `state_dict`."""
        if self.groups is None:
            return {OPTIMIZER_STATE: serialize(self._state_dict())}
        state: dict[str, Tensor] = {}
        for rule, names in self.groups:
            for name in names:
                weight = self.parameters[name]
                own = self.optimizer.state.get(weight, {})
                if own or weight.requires_grad:
                    state |= {
                        f"moments/{k}/{name}": own[k] if k in own else torch.zeros_like(weight) for k in rule.moments
                    }
                    if rule.counts_steps:
                        state[f"parameter_steps/{name}"] = torch.as_tensor(own.get("step", 0)).to(weight.device).long()
        return state

    def _state_dict(self) -> dict[str, Any]:
        """With the optimizer's own counters. Functions and the like in its groups come back with the constructor."""
        state = dict(self.optimizer.state_dict())
        groups = state.get("param_groups", ())
        state["param_groups"] = [{key: v for key, v in group.items() if is_serializable(v)} for group in groups]
        numbers = {key: value for key, value in vars(self.optimizer).items() if type(value) in (int, float, bool)}
        schedulers = [scheduler.state_dict() for scheduler in self._schedulers()]
        return {"state_dict": state, "attributes": numbers, "schedulers": schedulers}

    def load(self, state: Mapping[str, Tensor]) -> None:
        if self.groups is None:
            self._load_state_dict(self._with_moments(deserialize(state[OPTIMIZER_STATE]), state))
            return
        self.optimizer.state.clear()
        for (rule, names), group in zip(self.groups, self.optimizer.param_groups, strict=True):
            for name in names:
                weight = self.parameters[name]
                if rule.moments and f"moments/{rule.moments[0]}/{name}" in state:
                    own: dict[str, Any] = self.optimizer.state[weight]
                    own.update({k: torch.empty_like(weight).copy_(state[f"moments/{k}/{name}"]) for k in rule.moments})
                    if rule.counts_steps:
                        steps = state[f"parameter_steps/{name}"]
                        device = weight.device if group.get("fused") or group.get("capturable") else "cpu"
                        own["step"] = int(steps) if isinstance(rule, LambRule) else steps.to(device, torch.float32)

    def _numbered(self, stored: dict[str, Any]) -> dict[int, str]:
        """The name of the parameter that each number in a `_state_dict` stands for."""
        names = {weight: name for name, weight in self.parameters.items()}
        groups = zip(stored["state_dict"]["param_groups"], self.optimizer.param_groups, strict=False)
        pairs = (pair for then, now in groups for pair in zip(then["params"], now["params"], strict=False))
        return {number: names[weight] for number, weight in pairs}

    def _with_moments(self, stored: dict[str, Any], state: Mapping[str, Tensor]) -> dict[str, Any]:
        """Put back into a `_state_dict` the tensors that FSDP2 has kept out of it, to store them in pieces."""
        moments = under("moments/", dict(state))
        numbers = {name: number for number, name in self._numbered(stored).items()} if moments else {}
        for path, moment in moments.items():
            key, _, name = path.partition("/")
            stored["state_dict"]["state"].setdefault(numbers[name], {}).setdefault(key, moment)
        return stored

    def _load_state_dict(self, stored: dict[str, Any]) -> None:
        groups = zip(self.optimizer.param_groups, stored["state_dict"]["param_groups"], strict=False)
        self.optimizer.load_state_dict(stored["state_dict"] | {"param_groups": [now | then for now, then in groups]})
        vars(self.optimizer).update(stored["attributes"])
        for scheduler, state in zip(self._schedulers(), stored.get("schedulers", ()), strict=False):
            scheduler.load_state_dict(state)
        if stored.get("factor", 1) != 1:  # it was stored with the schedule's factor in its rates
            for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate
        for weight in self.parameters.values():  # fused kernels need a moment laid out as its weight is
            own = self.optimizer.state.get(weight, {})
            for key, value in own.items() if isinstance(own, dict) else ():
                if isinstance(value, Tensor) and value.shape == weight.shape and value.ndim > 1 and not value.is_sparse:
                    own[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _is_fusable(weight: Tensor) -> bool:
    dense = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    return dense and weight.dtype == torch.float32 and weight.device.type in ("cpu", "cuda")
