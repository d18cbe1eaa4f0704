"""The `loss` and `objective` sections."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.data.labels import inputs_and_label
from lockstep.experiments.builders.modules import chosen_output
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.base import Target
from lockstep.modules.calling import Signature
from lockstep.tasks.loss import UserLoss
from lockstep.tasks.objective import Objective

_AS_CLASSES: dict[Any, Any] = {  # which `UserLoss` recognises
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.binary_cross_entropy: nn.BCELoss,
}


def build_loss(section: Target, data: DataSet, device: torch.device) -> UserLoss | None:
    if section.target is None:
        return None
    target = import_target("loss", section)
    target = _AS_CLASSES.get(target, target) if inspect.isfunction(target) else target
    if not inspect.isclass(target):
        arguments = _with_tensors(target, arguments_for("loss", target, section, positional=2), device)
        return UserLoss(partial(target, **arguments), section.target)
    offered = {"num_classes": data.num_classes} if data.num_classes else {}
    arguments = _with_tensors(target, arguments_for("loss", target, section, offered), device)
    try:
        loss: Any = target(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{section.target} refuses its arguments: {error}") from error
    return UserLoss(loss.to(device) if isinstance(loss, nn.Module) else loss, section.target)


def _with_tensors(function: Callable[..., Any], arguments: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """A config has only numbers and lists. They become tensors where the annotation allows nothing else."""
    parameters = inspect.signature(function).parameters
    converted = dict(arguments)
    for name, value in arguments.items():
        annotation = str(parameters[name].annotation).lower() if name in parameters else ""
        takes_plain = any(kind in annotation for kind in ("float", "int", "list", "sequence"))
        if "tensor" in annotation and not takes_plain and value is not None:
            try:
                converted[name] = torch.tensor(value, dtype=torch.float32, device=device)
            except (TypeError, ValueError) as error:
                raise UserError(f"loss.{name} must be a number or a list of numbers, not {value!r}.") from error
    return converted


def build_objective(config: Config, data: DataSet, loss: UserLoss | None, widens: bool) -> Objective | None:
    """The user's own, or that of their loss on a DataLoader's labels, of which a sample may have any number."""
    section = config.objective
    if section.target:
        target = import_target("objective", section)
        arguments = arguments_for("objective", target, section, positional=0 if inspect.isclass(target) else 2)
        function: Any = target(**arguments) if inspect.isclass(target) else partial(target, **arguments)
        if isinstance(function, nn.Module) and any(weight.requires_grad for weight in function.parameters()):
            raise UserError(f"{section.target} has parameters, which nothing would train. Move them to the model.")
        return Objective(function=function, widens=widens)
    if not (loss and data.source and data.task == "unlabelled"):
        return None

    signature = None  # the same for every member, and so found in the first pass

    def summed(model: nn.Module, batch: Any) -> tuple[torch.Tensor, Any]:
        nonlocal signature
        inputs, labels = inputs_and_label(batch, "A batch")
        if not isinstance(labels, torch.Tensor):
            raise UserError(f"A batch has no tensor of labels to give to {loss.name}. Use objective._target_.")
        signature = signature or Signature.of(model, inputs, chosen_output(config))
        total, counted, _ = loss(signature.call(model, inputs), labels)
        return total * labels.numel(), counted * labels.numel()

    return Objective(function=summed, widens=widens)
