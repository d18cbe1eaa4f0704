from dataclasses import fields

import pytest
import torch

from lockstep.tasks.classification import BinaryClassification, Classification
from lockstep.tasks.objective import OwnLoss
from lockstep.tasks.regression import Regression
from lockstep.vendors.workers.task import WorkerTask

OUTPUTS, FLOATS = torch.rand(2, 5, 2, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("kind", "task", "outputs", "targets"),
    [
        ("classification", Classification(("a", "b")), OUTPUTS, FLOATS),
        ("classification", Classification(("a", "b")), OUTPUTS, FLOATS.argmax(1)),
        ("binary", BinaryClassification(("a", "b")), OUTPUTS[:, :1], FLOATS[:, 0]),
        ("regression", Regression(1.0), OUTPUTS[:, :1], FLOATS[:, 0]),
        ("unlabelled", OwnLoss(), OUTPUTS, FLOATS),
    ],
)
def test_the_workers_loss_is_the_tasks(kind, task, outputs, targets):
    empty = dict.fromkeys(field.name for field in fields(WorkerTask))
    worker = WorkerTask(**empty | {"signature": {}, "loss_kind": kind})
    assert worker.loss(torch.nn.Identity(), outputs, targets) == task.loss(outputs, targets).mean()
