from dataclasses import fields

import pytest
import torch
from lockstep.tasks.own_loss import OwnLoss

from lockstep.tasks.classification import Classification
from lockstep.tasks.regression import Regression
from lockstep.vendors.workers.task import Task


@pytest.mark.parametrize(
    ("name", "objective"),
    [("classification", Classification(("a", "b"))), ("regression", Regression(1.0)), ("own", OwnLoss())],
)
def test_the_workers_loss_is_the_objectives(name, objective):
    task = Task(**dict.fromkeys(field.name for field in fields(Task)) | {"signature": {}, "objective": name})
    outputs, targets = torch.rand(2, 5, 2)
    assert task.loss(torch.nn.Identity(), outputs, targets) == objective.loss(outputs, targets)
