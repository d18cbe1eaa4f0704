"""Trying a metric on made-up answers, so that it does not first fail when training has ended."""

import torch

from lockstep.core.batch import IGNORED
from lockstep.core.containers import copied
from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.tasks.metrics import BUILT_IN
from lockstep.tasks.task import Task
from lockstep.training.loss_trial import random_outputs
from lockstep.training.members import ModelFactory


@torch.no_grad()
def try_metric(task: Task, data: DataSet, models: ModelFactory) -> None:
    """Call the metric on random answers, with the labels of the split that chooses the best weights."""
    assert task.metric
    name, split = ("validation", data.val) if data.val else ("test", data.test)
    labels = split.labels.cpu()
    if data.classes:
        labels = labels[labels != IGNORED]
    if task.metric is BUILT_IN["auc"] and len(labels.unique()) < 2:
        raise UserError(f"The {name} split has only one class, and so no AUC. Hold out more, or use metric=loss.")
    if data.target:
        outputs = labels.flip(0)  # values that the target can have
    elif data.classes:
        outputs = random_outputs(task.output_shapes[0], labels)
    else:
        model = models.for_trial().eval()
        example = models.signature(model).call(model, copied(models.to_trial(models.example)))
        outputs = random_outputs(example.shape[1:], labels)
    answers, targets = task.answers(task.read_out(outputs[None]), labels)
    task.metric(answers[0], targets)
