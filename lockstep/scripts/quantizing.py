"""The observer that quantises the models which a script trains, and measures the coverage in its first step.

From an optimizer's creation to that step, compiled code runs eagerly. So a model is converted before it is compiled,
even one that is only ever called inside a compiled function. Where several models take turns, as in a GAN, the
measurement goes on until each has had its step.
"""

import atexit
import os
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.scripts.inside import job
from lockstep.scripts.inside.reports import ERROR, NO_MODEL, report, stop
from lockstep.scripts.inside.watch import parameters_of, watch_calls, watch_steps
from lockstep.scripts.trained import TrainedModels, as_one, mistakes_reported, quantize_arguments

if TYPE_CHECKING:
    from lockstep.precision.library import Health

_MOST_STEPS = 16  # of one measurement, in wait for a model that is seldom updated


def start(settings: dict[str, Any]) -> None:
    job.start(settings)
    quantizer = _Quantizer(settings)
    watch_calls(quantizer.before_call)
    watch_steps(quantizer.before_step, quantizer.after_step)


class _Quantizer:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._trained = TrainedModels(self._measure_next_step)
        self._models: list[nn.Module] = []  # the latest
        self._model: nn.Module | None = None  # those as one
        self._arguments: dict[str, Any] = {}
        self._step = 1
        self._eager: ExitStack | None = None  # while a step is to be measured
        self._health: Health | None = None  # once that has begun
        self._measuring = ExitStack()
        self._measured_from = 1
        self._unstepped: list[nn.Module] = []
        self._printed = 0  # bytes

    def _measure_next_step(self) -> None:
        if not self._eager:
            self._eager = ExitStack()
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))

    def before_call(self, *_: Any) -> None:
        if not self._eager or self._health or self._is_over:
            return
        from lockstep.core.torch_private import is_in_backward  # a launcher or a loader's worker need not wait for it
        from lockstep.precision.library import health, quantize

        with mistakes_reported(self._settings), warnings.catch_warnings(), torch.inference_mode(False):
            warnings.filterwarnings("ignore", "Most weights")  # the coverage will tell
            if models := self._trained.take_new():
                self._arguments = quantize_arguments(self._settings)
                self._models = models
                self._model = quantize(as_one(models), **self._arguments)
        if self._model is not None and torch.is_grad_enabled() and not is_in_backward():
            self._health = self._measuring.enter_context(health(self._model))
            self._measured_from, self._unstepped = self._step, self._models

    @property
    def _is_over(self) -> bool:
        last = self._settings.get("unquantize_after")
        return last is not None and self._step > last

    def _note_output(self) -> None:
        """So that the step can be told after which the script has printed its score."""
        is_first = os.environ.get("RANK", "0") == "0"
        with suppress(OSError):
            if is_first and (printed := Path(self._settings["log"]).stat().st_size) != self._printed:
                self._printed = printed
                report(self._settings, after=self._step - 1, printed=printed)

    def before_step(self, optimizer: Optimizer) -> None:
        self._note_output()
        if self._model is None:
            stop(self._settings, ERROR, NO_MODEL)
        if self._health:
            stepped = set(parameters_of(optimizer))
            self._unstepped = [model for model in self._unstepped if stepped.isdisjoint(model.parameters())]
            is_over = self._step + 1 - self._measured_from >= _MOST_STEPS or self._begins_a_rule(self._step + 1)
            if is_over or not self._unstepped:
                self._report()
            else:
                atexit.register(self._report)

    def _report(self) -> None:
        if not (self._eager and self._health):
            return
        with mistakes_reported(self._settings):
            self._measuring.close()
        self._eager.close()
        found, self._eager, self._health = self._health, None, None
        precision = {"layers": [*found.layers], **found.measured.summary(), "rerouted": found.rerouted}
        report(self._settings, step=self._measured_from, precision=precision)
        if self._trained.has_new:
            self._measure_next_step()

    def after_step(self, _optimizer: object) -> None:
        was_over = self._is_over
        self._step += 1
        if self._is_over:
            if self._model is not None and not was_over:
                from lockstep.precision.library import unquantize

                self._report()
                torch.compiler.set_stance("force_eager")  # for good, since the graphs hold the quantised matmuls
                unquantize(self._model)
        elif self._begins_a_rule(self._step):
            self._measure_next_step()

    def _begins_a_rule(self, step: int) -> bool:
        return any(rule["from_step"] == step for rule in self._arguments["rules"])
