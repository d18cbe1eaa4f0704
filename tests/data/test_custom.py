"""data=custom: what a torch Dataset may give."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, TensorDataset

from lockstep.core.errors import UserError
from lockstep.data import cache
from lockstep.data.custom import from_datasets
from lockstep.data.splitting import Holdout

POINTS = torch.arange(30, dtype=torch.float64).view(10, 3)


class Stream(IterableDataset):
    classes = ("even", "odd")

    def __iter__(self):
        return ((POINTS[n].numpy(), np.int32(n % 2)) for n in range(10))


def load(train, **others):
    return from_datasets({"train": train, **others}, Path("root"), Holdout())


@pytest.mark.parametrize("resident", [0, 2**20])
def test_samples_keep_their_values_and_labels(resident, monkeypatch):
    monkeypatch.setattr(cache, "RESIDENT_BYTES", resident)
    data = load(Stream(), test=TensorDataset(-POINTS[:2], torch.tensor([1, 1])))
    inputs, labels = data.train.take(torch.tensor([9, 0]))
    assert torch.equal(data.normalize(inputs), POINTS[[9, 0]].float())
    assert (labels.tolist(), data.classes, data.white) == ([1, 0], ("even", "odd"), None)
    assert torch.equal(data.test.take(torch.arange(2))[0], -POINTS[:2].float())
    assert list(Path("root").iterdir()) == []


def test_images_with_named_classes():
    data = load([(Image.new("L", (5, 4), n), "ba"[n // 5]) for n in range(10)])
    assert (data.input_shape, data.classes, data.white, data.test.size) == ((1, 4, 5), ("a", "b"), 255, 2)
    assert data.train.labels.tolist() == (data.train.inputs[:, 0, 0, 0] < 5).tolist()
    assert data.normalize(data.train.inputs).mean() == pytest.approx(0, abs=1e-6)


def test_float_labels_are_regressed_on():
    data = load(TensorDataset(POINTS, 100 * POINTS[:, :1]))
    assert data.train.labels.std(correction=0) == pytest.approx(1)
    assert torch.allclose(data.test.labels * data.target.std + data.target.mean, 100 * data.test.inputs[:, 0])


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (7, "gave a int"),
        ([], "train set .* is empty"),
        ([([1], 0), {"x": 1, "y": 2}], "Sample 1 of the train set is not a pair"),
        ([([1], 0), ([1, 2], 1)], r"Sample 1 of the train set is float32 \[2\], and the first is float32 \[1\]"),
        ([([1], 0), ([np.nan], 1)], "Sample 1 .* not finite"),
        ([("text", 0)], "Sample 0 .* unusable input"),
        ([([1], 0), ([1], -1)], "Sample 1 .* label -1"),
        ([([1], torch.ones(2))], "Sample 0 .* label"),
        ([([1], 0), ([1], 0.5)], "labels mix"),
        ([([1], 0), ([1], 0)], "at least two"),
        ([([1], "a"), ([1], "a")], "at least two"),
    ],
)
def test_a_fault_is_named(dataset, message):
    with pytest.raises(UserError, match=message):
        load(dataset)
