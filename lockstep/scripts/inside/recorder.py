"""The observer that records a script's first steps, and then holds the script still until the command kills it.

A step lasts until a parameter is about to be stepped again, so it has one update of each of a GAN's two models.

A script may follow a record. Once its own gradients are noted it gets the record's, and once its own update is noted
it gets the record's weights. So every step starts from the same point on both sides, and an update shows the optimizer
alone. Of a large tensor, a record keeps only some elements. The others are put back after each step, on every side.
"""

import math
import os
import sys
import time
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from . import digests
from .arithmetic import Perturbation, Roundoff, roundoff_of, switch_off_dropout
from .inventory import Inventory
from .matching import layer_of, match_parameters
from .passes import Passes, unnoticed
from .store import Document, Draft, Stored
from .watch import AfterCall, parameters_of, watch_batches, watch_calls, watch_clipping, watch_seeding, watch_steps

_MOST_SKIPPED = 20  # steps that a GradScaler may skip on top of those that were asked for


def start(settings: Document) -> None:
    if not settings["dropout"]:
        switch_off_dropout()
    recorder = Recorder(settings)
    watch_batches(recorder.passes.fetched)
    watch_calls(recorder.before_call)
    watch_clipping(recorder.clipped)
    watch_seeding(recorder.passes.draws.seeded)
    watch_steps(recorder.before_step, recorder.after_step)
    step_unless_overflowed = torch.amp.GradScaler._maybe_opt_step

    def _maybe_opt_step(scaler: Any, optimizer: Any, state: Document, *args: Any, **kwargs: Any) -> Any:
        if any(found.item() for found in state["found_inf_per_device"].values()):
            return recorder.overflowed_step(optimizer)
        return step_unless_overflowed(scaler, optimizer, state, *args, **kwargs)

    torch.amp.GradScaler._maybe_opt_step = _disable_dynamo(_maybe_opt_step)  # type: ignore[method-assign, arg-type]


class Recorder:
    def __init__(self, settings: Document) -> None:
        self._settings = settings
        self._draft = Draft(Path(settings["draft"]))
        self._roundoff = Roundoff()
        self.passes = Passes(self._roundoff, self._led_draws)
        self._inventory = Inventory()
        self._perturbation = Perturbation(settings["perturbation"]) if settings["perturbation"] else None
        self._perturbed: set[int] = set()
        self._rank, self._ranks = 0, 1
        self._number, self._last = 0, settings["steps"]
        self._step: Document = {}
        self._turns = 0  # how often any optimizer has stepped
        self._led: Document = {}  # the leader's step of the same number
        self._partners: dict[str, str] = {}
        self._kept = 0  # elements of each tensor
        self._held: dict[str, Tensor] = {}  # large tensors, as they were before the step
        self._overflowed = False
        self._clips: list[Document] = []  # since an optimizer last stepped

    @cached_property
    def _leader(self) -> Stored | None:
        return Stored(Path(self._settings["follow"])) if self._settings["follow"] else None

    def before_call(self, module: nn.Module, args: Any, kwargs: Any, depth: int) -> AfterCall | None:
        if torch.utils.data.get_worker_info() is not None:
            return None
        if self._perturbation and not depth and not self._number:
            with unnoticed():
                for parameter in module.parameters():
                    if id(parameter) not in self._perturbed and not nn.parameter.is_lazy(parameter):
                        self._perturbed.add(id(parameter))
                        self._perturbation.apply(parameter)
        return self.passes.before(module, args, kwargs, depth)

    @unnoticed()
    def clipped(self, norm: Tensor, max_norm: float) -> None:
        self._clips.append({"norm": digests.flat(norm).item(), "max_norm": float(max_norm)})

    def overflowed_step(self, optimizer: Any) -> None:
        """A step that a GradScaler skips has used up a batch, so it counts. A follower takes it as its leader did."""
        while not isinstance(vars(optimizer).get("param_groups"), list):  # Accelerate and Lightning wrap it
            optimizer = optimizer.optimizer
        self._overflowed = True
        if self._settings["follow"]:
            optimizer.step()
        else:
            self.before_step(optimizer)
            self.after_step(optimizer)

    @unnoticed()
    def before_step(self, optimizer: Optimizer) -> None:
        keys = self._inventory.keys_of(optimizer)
        if not self._step or not self._step["updates"].keys().isdisjoint(keys):
            self._begin_step()
        # A fused optimizer unscales the gradients itself, and skips the step if they have overflowed.
        scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        overflowed, self._overflowed = self._overflowed or bool(found_inf), False
        if found_inf and self._led:
            found_inf.zero_()
        if overflowed and not self._step["overflowed"] and not self._settings["follow"]:
            self._last = min(self._last + 1, self._settings["steps"] + _MOST_SKIPPED)
        self._step["overflowed"] |= overflowed
        self._step["passes"].append(self._take_passes())
        self._turns += 1
        self._step["clips"] += self._clips
        self._clips.clear()
        turn = sum(bool(passes["sites"]) for passes in self._step["passes"])  # of optimizers with passes between them
        remaining = iter(keys)
        shared = {"optimizer": type(optimizer).__name__, "schedulers": self._inventory.describe_schedulers(optimizer)}
        for group in optimizer.param_groups:
            self._step["groups"].append({**shared, "settings": _numbers(group)})
            for parameter in group["params"]:
                key = next(remaining)
                update = self._step["updates"][key] = {
                    "group": len(self._step["groups"]) - 1,
                    "turn": turn,
                    "overflowed": overflowed,
                }
                self._note_gradient(key, parameter, update, 1.0 if scale is None else float(scale))
        if self._number == 1:
            self._match()
        for key, parameter in zip(keys, parameters_of(optimizer), strict=True):
            self._give_gradient(key, parameter, 1.0 if scale is None else float(scale))

    @unnoticed()
    def after_step(self, optimizer: Optimizer) -> None:
        for key, parameter in zip(self._inventory.keys_of(optimizer), parameters_of(optimizer), strict=True):
            if "before" in (update := self._step["updates"][key]):
                self._settle(key, parameter, update)
        self._step["roundoff"] = self._roundoff.value
        self._draft.add_step(self._rank, self._number, self._step)
        if self._number >= self._last and self._step["updates"].keys() >= self._inventory.optimized:
            self._stop()

    def _begin_step(self) -> None:
        if self._number >= self._last:
            self._stop()
        parameters = self._inventory.tensors("_parameters")
        if not self._number:
            self._begin_training(parameters)
        self._number += 1
        if self._leader:
            rank = self._rank if self._leader.header["ranks"] == self._ranks else 0
            self._led = self._leader.step(rank, self._number) if self._number <= self._leader.header["steps"] else {}
        modules = dict(self._inventory.modules())
        self._roundoff.note_layers(modules.values())
        dynamo = sys.modules.get("torch._dynamo.utils")
        self._step = {
            "torch": str(torch.__version__),
            "ranks": self._ranks,
            "kept": self._kept,
            "compiled": bool(dynamo and dynamo.counters["stats"]["unique_graphs"]),
            "modules": self._inventory.describe_modules(),
            "parameters": {key: self._describe(tensor) for key, tensor in parameters.items()},
            "buffers": {key: self._describe(tensor) for key, tensor in self._inventory.tensors("_buffers").items()},
            "passes": [],
            "clips": [],
            "groups": [],
            "updates": {},
            "overflowed": False,
        }
        trained_models = {key.partition("/")[0] for key in self._inventory.optimized}
        for key, entry in self._step["parameters"].items():
            entry.update(
                optimized=key in self._inventory.optimized, model_trains=key.partition("/")[0] in trained_models
            )
            entry.update(frozen=not parameters[key].requires_grad, has_gradient=parameters[key].grad is not None)

    def _begin_training(self, parameters: dict[str, Tensor]) -> None:
        self._rank, self._ranks = _place()
        if not self._draft.claim(self._rank):
            self._stop("trains in several processes that are not ranks of one group. Give one training's command.")
        if self._leader:
            self._kept = self._leader.header["kept"]
        else:
            sizes = [parameters[key].numel() for key in self._inventory.optimized if parameters[key].requires_grad]
            self._kept = _most_kept(sizes, self._settings["elements"])

    def _take_passes(self) -> Document:
        return self.passes.take({id(module): key for key, module in self._inventory.modules()}, self._store)

    def _match(self) -> None:
        """Note in which order the layers ran, which helps to tell apart those that start alike, and pair them."""
        parameters, sites = self._step["parameters"], self._step["passes"][0]["sites"]
        order = {site["module"]: site["calls"][0]["order"] for site in sites if not site["argument"]}
        for key, entry in parameters.items():
            if layer_of(key) in order:
                entry["called"] = order[layer_of(key)]
        if self._led and not self._partners:
            pairs = match_parameters(self._led["parameters"], parameters)
            self._partners = {
                ours: theirs
                for theirs, ours in pairs.items()
                if self._led["parameters"][theirs]["size"] == parameters[ours]["size"]
            }

    def _describe(self, tensor: Tensor) -> Document:
        values = digests.flat(tensor)
        sketch = digests.sketch(values)
        entry = {"shape": list(tensor.shape), "size": len(values), "roundoff": roundoff_of(tensor.dtype)}
        return {**entry, "sketch": self._store(sketch), "start": sketch[:16].float().nan_to_num().tolist()}

    def _note_gradient(self, key: str, parameter: Tensor, update: Document, scale: float) -> None:
        if not parameter.numel() or (parameter.grad is None and not parameter.requires_grad):
            return
        weights = digests.flat(parameter)
        kept = digests.positions(len(weights), self._kept)
        update["before"] = self._store(weights[kept])
        if len(weights) > self._kept:
            self._held[key] = weights.to("cpu", copy=True)
        if parameter.grad is not None:
            gradient = digests.flat(parameter.grad)
            self._roundoff.note(gradient.dtype)
            self._roundoff.note_gradient(gradient)
            update["gradient"] = self._store(gradient[slice(0) if update["overflowed"] else kept].float() / scale)
            update["sketch"] = self._store(digests.sketch(gradient).double() / scale)
            update["norm"] = digests.norm(gradient) / scale

    def _give_gradient(self, key: str, parameter: Tensor, scale: float) -> None:
        update, led = self._step["updates"][key], self._led_update(key)
        if not self._settings["follow"]:
            return
        if led.get("overflowed") or (update["overflowed"] and "gradient" not in led):
            parameter.grad = None  # which makes an optimizer pass the parameter by
        elif "gradient" in led and parameter.grad is not None and parameter.grad.layout == torch.strided:
            gradient = digests.flat(parameter.grad)
            gradient = gradient.nan_to_num(0, 0, 0) if update["overflowed"] else gradient.clone()
            digests.overwrite(parameter.grad, self._with_kept(gradient, self._load(led["gradient"]) * scale))
            update["given"] = True

    def _settle(self, key: str, parameter: Tensor, update: Document) -> None:
        """Note the update, and set the weights from which the next step starts."""
        weights, led = digests.flat(parameter), self._led_update(key)
        kept = weights[digests.positions(len(weights), self._kept)]
        update["after"] = update["settled"] = self._store(kept)
        if "after" in led:
            kept = self._load(led["after"]).to(kept.dtype)
            update["settled"] = self._store(kept)
        if "after" in led or key in self._held:
            start = self._held.pop(key) if key in self._held else torch.empty_like(weights)
            digests.overwrite(parameter, self._with_kept(start, kept))
        if self._perturbation:
            self._perturbation.apply(parameter)

    def _led_update(self, key: str) -> Document:
        return self._led.get("updates", {}).get(self._partners.get(key), {})

    def _led_draws(self) -> Document:
        return self._all_led_draws.get(self._turns, {})

    @cached_property
    def _all_led_draws(self) -> dict[int, Document]:
        rank, ranks = _place()
        if not self._leader or self._leader.header["ranks"] != ranks:
            return {}
        steps = (self._leader.step(rank, number + 1) for number in range(self._leader.header["steps"]))
        return dict(enumerate(passes.get("draws", {}) for step in steps for passes in step["passes"]))

    def _with_kept(self, values: Tensor, kept: Tensor) -> Tensor:
        values[digests.positions(len(values), self._kept)] = kept.to(values)
        return values

    def _store(self, values: Tensor) -> str:
        return self._draft.add_array(digests.to_bytes(values))

    def _load(self, name: str) -> Tensor:
        assert self._leader
        return digests.from_bytes(self._leader.read(name))

    def _stop(self, problem: str | None = None) -> NoReturn:
        """Neither return nor raise, which would let the script save. If the command has died, die the same way."""
        self._draft.end(self._rank, self._ranks, problem)
        try:
            while True:
                time.sleep(0.5)
                os.kill(self._settings["command"], 0)
        finally:
            os.killpg(0, 9)


def _place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def _most_kept(sizes: list[int], budget: int) -> int:
    """The largest number of elements of each tensor that keeps their sum within the budget."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := budget // (len(sizes) - done)):
            return max(1, share)
        budget -= size
    return 2 * max([budget, *sizes])  # a complex tensor has twice its elements


def _numbers(group: Document) -> dict[str, list[float]]:
    """A parameter group's numerical settings. Text is left out, since it may be anything."""
    found = {}
    for name, value in group.items():
        values = value if isinstance(value, (tuple, list)) else [value]
        if name != "params" and all(_is_number(each) for each in values):
            found[name] = [float(each) for each in values]
    return found


def _is_number(value: Any) -> bool:
    return math.prod(value.shape) == 1 if isinstance(value, Tensor) else isinstance(value, Real)
