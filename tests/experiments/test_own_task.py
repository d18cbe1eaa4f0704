"""Labels that only the user's loss and metric understand, and data without any."""

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

from lockstep import UserError
from lockstep.experiments.builders.datasets import build_data
from lockstep.experiments.builders.losses import build_loss, build_metric
from tests.support import MLP, config, run

HERE = "tests.experiments.test_own_task"
OWN = f"task=custom data=custom data._target_={HERE}.images loss._target_={HERE}.Dice"


def images(label_shape):
    return TensorDataset(torch.randn(20, 1, 4, 4), torch.randint(3, (20, *label_shape)))


class Dice:
    def __init__(self, num_classes=3):
        self.num_classes = num_classes

    def __call__(self, outputs, targets):
        return outputs.sum()


class Norm(nn.Linear):
    """It gives its own loss: a mean over the batch, or a number for each sample."""

    def __init__(self, each):
        super().__init__(40, 1)
        self.each = each

    def forward(self, x):
        losses = super().forward(x).square()[:, 0]
        return losses if self.each else losses.mean()


def log_loss(y_true, y_pred):
    """With the signature that it has in scikit-learn 1.4."""
    return metrics.log_loss(y_true, y_pred)


@pytest.mark.parametrize("option", ["data.flip=true", "data.crop=1"])
def test_an_image_is_not_moved_without_its_mask(option):
    with pytest.raises(UserError, match="move an image and not its label"):
        build_data(config(f"{OWN} +data.label_shape=[4,4] {option}"))
    assert build_data(config(f"{OWN} +data.label_shape=[5] {option}")).custom_labels


def test_an_image_is_not_shrunk_without_its_mask():
    with pytest.raises(UserError, match="resizes an image and not its mask"):
        build_data(config(f"{OWN} +data.label_shape=[4,4] data.shrink_until=0.5"))


@pytest.mark.parametrize(("label_shape", "expected"), [("[4,4]", 3), ("[5]", 5)])
def test_a_loss_and_a_metric_get_a_number_of_classes_only_where_the_labels_tell_it(label_shape, expected):
    metric = f"custom_metric._target_={HERE}.Dice custom_metric.better=higher"
    chosen = config(f"{OWN} +data.label_shape={label_shape} {metric}")
    data = build_data(chosen)
    assert build_loss(chosen.loss, data, torch.device("cpu")).source.num_classes == expected
    assert build_metric(chosen, data).function.num_classes == expected


def test_log_loss_gets_probabilities_whatever_it_calls_them():
    chosen = config(f"{MLP} data.classes=2 custom_metric._target_={HERE}.log_loss custom_metric.better=lower")
    logits, labels = torch.randn(10, 2).double(), torch.arange(10) % 2
    value = build_metric(chosen, build_data(chosen))(logits.softmax(1), labels)
    assert value == pytest.approx(F.cross_entropy(logits, labels).item())


def test_a_loss_of_the_whole_batch_gives_no_out_of_bag_score():
    bagged = f"data=described model=custom model._target_={HERE}.Norm ensemble.sampling=bootstrap train.max_steps=0"
    assert 0 < run(f"{bagged} +model.each=true", "each")["out_of_bag"]["count"] < 24
    whole = run(f"{bagged} +model.each=false", "whole")
    assert whole["out_of_bag"] == {"count": 0, "loss": None}
    assert whole["test"]["count"] == 24
