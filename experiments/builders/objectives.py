"""The objective, which follows from the data, and the `loss` section."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.tasks.classification import Classification
from lockstep.tasks.own_loss import OwnLoss
from lockstep.tasks.regression import Regression
from lockstep.tasks.task import Criterion, Objective


def build_objective(config: Config, data: DataSet, device: torch.device, soft: bool, stacked: bool = True) -> Objective:
    """`soft` is whether some targets are mixed or smoothed."""
    if data.classes:
        criterion = _criterion(config, device, len(data.classes), numbered=not soft)
        return Classification(data.classes, criterion, by_index=not soft and not stacked)
    return Regression(data.target.std, _criterion(config, device, 1, numbered=False)) if data.target else OwnLoss()


def _criterion(config: Config, device: torch.device, outputs: int, numbered: bool) -> Criterion | None:
    """It gets class numbers, as torch's losses do, wherever the targets are `numbered` classes."""
    if config.loss.target is None:
        return None
    target = import_target("loss", config.loss)
    function: Any
    if inspect.isclass(target):
        function = target(**arguments_for("loss", target, config.loss, {"num_classes": outputs}))
    else:
        function = partial(target, **arguments_for("loss", target, config.loss, positional=2))
    if isinstance(function, nn.Module):
        if any(True for _ in function.parameters()):
            raise UserError(f"{config.loss.target} has parameters, which nothing would train. Move them to the model.")
        function.to(device)

    def criterion(scores: Tensor, targets: Tensor) -> Tensor:
        return function(scores, targets.argmax(-1) if numbered else targets)

    given = "class numbers" if numbered else f"floats shaped [batch, {outputs}]"
    try:
        trial = criterion(*torch.full((2, 2, outputs), 1 / outputs, device=device))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise UserError(f"{config.loss.target} fails on outputs and targets that are {given}: {error}") from error
    if not isinstance(trial, Tensor) or trial.ndim:
        raise UserError(f"{config.loss.target} must give one number: the mean loss over the batch.")
    return criterion
