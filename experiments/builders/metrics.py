"""`metric`, and the `custom_metric` section."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.tasks.metrics import BUILT_IN, Metric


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
    if inspect.isclass(target):
        offered = {"num_classes": data.num_classes} if data.num_classes else {}
        arguments = arguments_for("custom_metric", target, section, offered)
        try:
            instance: Any = target(**arguments)
        except (TypeError, ValueError) as error:
            raise UserError(f"{section.target} refuses its arguments: {error}") from error
        return Metric("custom", instance, section.target)
    function = partial(target, **arguments_for("custom_metric", target, section, positional=2))
    first, second, *_ = [*inspect.signature(target).parameters, "", ""]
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
