"""The `loss`, `objective` and `custom_metric` sections, and the `metric` that decides."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.data.samples import inputs_and_label
from lockstep.experiments.builders.modules import chosen_output
from lockstep.experiments.builders.targets import bound, import_target
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.base import Target
from lockstep.modules.calling import Signature
from lockstep.tasks.objective import Objective
from lockstep.tasks.task import BUILT_IN, Metric, UserLoss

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
    loss = bound("loss", target, section, _offered(data), partial(_with_tensors, target, device=device))
    return UserLoss(loss.to(device) if isinstance(loss, nn.Module) else loss, section.target)


def _offered(data: DataSet) -> dict[str, Any]:
    return {"num_classes": data.num_classes} if data.num_classes else {}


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
        function = bound("objective", import_target("objective", section), section)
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


def chosen_metric(config: Config, data: DataSet) -> tuple[str, bool]:
    """The name of the score that decides, and whether more of it is better."""
    name: str = config.metric
    if name == "auto":
        name = "custom" if config.custom_metric.target else "accuracy" if data.classes else "loss"
        name = "loss" if config.objective.target else name
    return name, config.custom_metric.better == "higher" if name == "custom" else name != "loss"


def build_metric(config: Config, data: DataSet) -> Metric | None:
    """Build the metric that needs a whole split. None for the accuracy and the loss, which every run has."""
    section = config.custom_metric
    if section.target is None:
        return BUILT_IN.get(config.metric)
    target = import_target("custom_metric", section)
    function = bound("custom_metric", target, section, _offered(data))
    first, second, *_ = [*([] if inspect.isclass(target) else list(inspect.signature(target).parameters)), "", ""]
    if first in ("y_true", "y1"):
        # Older releases of scikit-learn call the probabilities of `log_loss` y_pred too.
        wants_classes = second in ("y_pred", "y2") and "log_loss" not in section.target.rpartition(".")[2]
        function = partial(_as_in_scikit_learn, function, bool(data.classes), wants_classes)
    return Metric("custom", function, section.target)


def _as_in_scikit_learn(
    function: Callable[..., Any], classifies: bool, wants_classes: bool, answers: Tensor, targets: Tensor
) -> Any:
    """Call a scikit-learn metric: with arrays, the targets first, and of two classes only the second's column."""
    if classifies and wants_classes:
        answers = answers.argmax(1)
    elif classifies and answers.shape[1] == 2:
        answers = answers[:, 1]
    return function(targets.numpy(), answers.numpy())
