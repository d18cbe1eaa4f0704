"""The observer that measures the damage of a low precision at some steps of a script, which trains on as it would."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError, describe
from lockstep.scripts.inside import job
from lockstep.scripts.inside.reports import ENOUGH, report, stop
from lockstep.scripts.inside.watch import AfterCall, watch_calls, watch_steps
from lockstep.scripts.replay import Recording
from lockstep.scripts.trained import TrainedModels, as_one, mistakes_reported, quantize_arguments

_MOST_PASSES = 64  # backward, in wait for one that reaches all of several models
_REPLAYED_WITHIN = 0.02  # of the loss. A pass may move a model's state, as spectral normalisation does.
_NOT_REPLAYED = "The script's loss cannot be computed again: {} Call lockstep.sensitivity in it, with an objective."


def start(settings: dict[str, Any]) -> None:
    job.start(settings)
    observer = _Observer(settings)
    watch_calls(observer.before_call)
    watch_steps(lambda _: None, observer.after_step)
    backward = Tensor.backward

    @functools.wraps(backward)
    def observed(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        recording = observer.before_backward()
        backward(loss, *args, **kwargs)
        if recording:
            with mistakes_reported(settings):
                observer.after_backward(recording, loss)

    Tensor.backward = observed  # type: ignore[method-assign, assignment]


class _Observer:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._due: list[int] = list(settings["steps"])
        self._trained = TrainedModels(lambda: torch.compiler.set_stance("force_eager"))
        self._models: list[nn.Module] = []
        self._step = 1
        self._passes = 0
        self._recording: Recording | None = None
        self._is_measuring = False

    def before_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any], depth: int) -> AfterCall | None:
        if self._is_measuring or depth:
            return None
        self._models = self._models or self._trained.take_new()
        if self._recording is None and self._models and self._step >= self._due[0] and torch.is_grad_enabled():
            self._recording = Recording(next(self._models[0].parameters()).device).__enter__()
        return self._recording.before_call(module, args, kwargs) if self._recording else None

    def before_backward(self) -> Recording | None:
        recording, self._recording = self._recording, None
        if recording:
            recording.__exit__(None, None, None)
            self._is_measuring = True  # a checkpointed block is called again
        return recording

    def after_backward(self, recording: Recording, loss: Tensor) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise UserError("A sensitivity analysis runs in one process. Give the command without its launcher.")
        model = as_one(self._models)
        grads = [weight.grad.to_dense() for weight in model.parameters() if weight.grad is not None]
        reached = _leaves_of(loss)
        if self._models[1:] and not all(reached.intersection(each.parameters()) for each in self._models):
            self._passes += 1
            if self._passes > _MOST_PASSES:
                raise UserError(_NOT_REPLAYED.format("it trains several models, and no loss depends on all of them."))
            self._recording = recording.__enter__()
        elif grads and all(grad.isfinite().all() for grad in grads):  # or a loss scaler is going to try again
            self._measure(model, recording, loss)
        self._is_measuring = False

    def _measure(self, model: nn.Module, recording: Recording, loss: Tensor) -> None:
        from lockstep.parity.damage import measure
        from lockstep.parity.sensitivity import check_share

        is_checked = False

        def replayed() -> Tensor:
            """Its first call is the one in which nothing is quantised."""
            nonlocal is_checked
            try:
                again = recording.replay(loss)
            except (KeyError, ValueError, RuntimeError) as error:
                raise UserError(_NOT_REPLAYED.format(f"{describe(error)}.")) from error
            if not is_checked and not torch.isclose(again, loss, rtol=_REPLAYED_WITHIN).all():
                raise UserError(_NOT_REPLAYED.format(f"it was {loss.item():.4g}, and is now {again.item():.4g}."))
            is_checked = True
            return again

        if loss.numel() > 1:
            raise UserError(_NOT_REPLAYED.format("it calls backward on a tensor that is no loss."))
        found = measure(model, replayed, quantize_arguments(self._settings), self._settings["groups"], seed=self._step)
        check_share([found], self._settings["share"])
        matmuls = [[*matmul, found.damage[matmul], flops] for matmul, flops in found.flops.items()]
        report(self._settings, step=self._step, matmuls=matmuls, grouped=sorted(found.grouped), high=found.high)
        self._passes = 0
        del self._due[0]
        if not self._due:
            stop(self._settings, ENOUGH)

    def after_step(self, _optimizer: object) -> None:
        self._step += 1


def _leaves_of(loss: Tensor) -> set[Tensor]:
    nodes: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}
