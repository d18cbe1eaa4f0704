"""The observer that quantises the models which a script trains, and measures the coverage in its first step.

From an optimizer's creation to that step, compiled code runs eagerly. So a model is converted before it is compiled,
even one that is only ever called inside a compiled function.
"""

import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lockstep.core.errors import UserError
from lockstep.scripts.inside import job
from lockstep.scripts.inside.reports import NO_MODEL, report
from lockstep.scripts.inside.watch import watch_calls, watch_steps
from lockstep.scripts.trained import TrainedModels, as_one, mistakes_reported, quantize_arguments

if TYPE_CHECKING:
    from lockstep.precision.library import Health


def start(settings: dict[str, Any]) -> None:
    job.start(settings)
    quantizer = _Quantizer(settings)
    watch_calls(quantizer.before_call)
    watch_steps(quantizer.before_step, quantizer.after_step)


class _Quantizer:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._trained = TrainedModels(self._measure_next_step)
        self._model: nn.Module | None = None  # the latest
        self._arguments: dict[str, Any] = {}
        self._step = 1
        self._eager: ExitStack | None = None  # while a step is to be measured
        self._health: Health | None = None  # once that has begun
        self._measuring = ExitStack()

    def _measure_next_step(self) -> None:
        if not self._eager:
            self._eager = ExitStack()
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))

    def before_call(self, *_: Any) -> None:
        if not self._eager or self._health:
            return
        from lockstep.core.torch_private import is_in_backward  # a launcher or a loader's worker need not wait for it
        from lockstep.precision.library import health, quantize

        with mistakes_reported(self._settings), warnings.catch_warnings(), torch.inference_mode(False):
            warnings.filterwarnings("ignore", "Most weights")  # the coverage will tell
            if models := self._trained.take_new():
                self._arguments = quantize_arguments(self._settings)
                self._model = quantize(as_one(models), **self._arguments)
        if self._model is not None and torch.is_grad_enabled() and not is_in_backward():
            self._health = self._measuring.enter_context(health(self._model))

    def before_step(self, _optimizer: object) -> None:
        with mistakes_reported(self._settings):
            if self._model is None:
                raise UserError(NO_MODEL)
            self._measuring.close()
        if self._eager and self._health:
            self._eager.close()
            found, self._eager, self._health = self._health, None, None
            report(self._settings, step=self._step, layers=[*found.layers], **found.summary, rerouted=found.rerouted)
            if self._trained.has_new:
                self._measure_next_step()

    def after_step(self, _optimizer: object) -> None:
        self._step += 1
        if any(rule["from_step"] == self._step for rule in self._arguments["rules"]):
            self._measure_next_step()
