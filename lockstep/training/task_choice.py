"""The task that a setup's data and loss make."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from lockstep.core.batch import IGNORED
from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.tasks.classification import BinaryClassification, Classification
from lockstep.tasks.language import Language
from lockstep.tasks.objective import CustomTask, ObjectiveTask, OwnLoss
from lockstep.tasks.regression import Regression
from lockstep.tasks.task import Task
from lockstep.training.setup import Setup


def choose_task(setup: Setup) -> Task:
    if setup.objective:
        return ObjectiveTask(names=setup.objective.names)
    data = setup.data
    loss = setup.loss
    metric = setup.metric
    soft = setup.augmentation.mixup or any(job.label_smoothing for job in setup.jobs)
    if data.has_ignored and (data.binary or setup.augmentation.mixup or (soft and loss)):
        raise UserError(
            "Some labels are -100, and such a label can be neither mixed, nor binary, nor smoothed for a loss of your "
            "own. Drop data.mixup, task=binary or train.label_smoothing, or leave those samples out."
        )
    if data.classes:
        kind = BinaryClassification if data.binary else Classification
        weights = _class_weights(setup.class_weights, data) if setup.class_weights else None
        return kind(data.classes, data.has_ignored, weights=weights, user_loss=loss, metric=metric)
    if data.target:
        return Regression(data.target.std, data.target.mean, user_loss=loss, metric=metric)
    if metric and not data.custom_labels:
        raise UserError(f"{metric.source} needs one answer and one label for each sample. Use metric=loss.")
    return Language(user_loss=loss) if data.task == "language" else _without_metrics(setup)


def _class_weights(given: Literal["balanced"] | Sequence[float], data: DataSet) -> Tensor:
    """Balanced ones are scikit-learn's: each class in the training split then weighs the same in all."""
    labels = data.train.labels
    classes = len(data.classes)
    if given == "balanced":
        counts = labels[labels != IGNORED].bincount(minlength=classes)
        return (counts.sum() / (counts.count_nonzero() * counts)).where(counts > 0, 0)
    if len(given) != classes:
        names = f": {', '.join(data.classes)}" if classes <= 20 else ""
        raise UserError(f"train.class_weights has {len(given)} weights. Give one for each of {classes} classes{names}.")
    return torch.tensor(given, dtype=torch.float32, device=labels.device)


def _without_metrics(setup: Setup) -> Task:
    data = setup.data
    loss = setup.loss
    if data.custom_labels and not loss:
        raise UserError(
            f"Labels shaped {list(data.train.labels.shape[1:])} have no built-in loss. Name one: for instance, "
            "loss._target_=torch.nn.MSELoss, torch.nn.BCEWithLogitsLoss or torch.nn.CrossEntropyLoss. "
            "If they are tokens to predict, add task=language."
        )
    if loss and not data.custom_labels:
        raise UserError(f"The data has no labels to give to {loss.name}. Let the model return its loss.")
    return CustomTask(user_loss=loss, metric=setup.metric) if loss else OwnLoss()
