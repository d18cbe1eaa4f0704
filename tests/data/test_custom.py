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
    assert inputs.dtype == torch.float64
    assert torch.equal(data.prepare(inputs), POINTS[[9, 0]])
    assert (labels.tolist(), data.classes, data.white) == ([1, 0], ("even", "odd"), None)
    assert torch.equal(data.test.take(torch.arange(2))[0], -POINTS[:2])
    assert list(Path("root").iterdir()) == []


def test_images_with_named_classes():
    data = load([(Image.new("L", (5, 4), n), "ba"[n // 5]) for n in range(10)])
    assert (data.input_shape, data.classes, data.white, data.test.size) == ((1, 4, 5), ("a", "b"), 255, 2)
    assert data.train.labels.tolist() == (data.train.inputs[:, 0, 0, 0] < 5).tolist()
    assert data.prepare(data.train.inputs).mean() == pytest.approx(0, abs=1e-6)


def test_float_labels_are_regressed_on():
    data = load(TensorDataset(POINTS, 100 * POINTS[:, :1]))
    assert data.train.labels.std(correction=0) == pytest.approx(1)
    assert torch.allclose(data.test.labels * data.target.std + data.target.mean, 100 * data.test.inputs[:, 0].float())


IDS = torch.arange(20).view(10, 2) + 2**40  # which no float32 could hold
MASKS = IDS % 3 == 0


@pytest.mark.parametrize("resident", [0, 2**20])
@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (lambda n: (IDS[n], n % 2), IDS),
        (lambda n: (IDS[n], MASKS[n], POINTS[n].bfloat16(), n % 2), (IDS, MASKS, POINTS.bfloat16())),
        (lambda n: ((IDS[n].numpy(), MASKS[n]), n % 2), (IDS, MASKS)),
        (lambda n: {"ids": IDS[n], "label": n % 2, "age": n / 2}, {"ids": IDS, "age": torch.arange(10) / 2}),
        (lambda n: ({"a": {"b": MASKS[n]}, "c": (IDS[n], IDS[n])}, n % 2), {"a": {"b": MASKS}, "c": (IDS, IDS)}),
    ],
    ids=["pair", "tuple", "nested tuple", "dict", "nested dict"],
)
def test_a_batch_keeps_the_form_and_the_dtypes_of_its_samples(sample, expected, resident, monkeypatch):
    monkeypatch.setattr(cache, "RESIDENT_BYTES", resident)
    samples = [sample(n) for n in range(10)]
    data = load(samples, test=samples)
    inputs, labels = data.train.take(torch.arange(10))
    torch.testing.assert_close(data.prepare(inputs), expected, rtol=0, atol=0)
    assert labels.tolist() == [0, 1] * 5


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (7, "gave a int"),
        ([], "train set .* is empty"),
        ([([1], 0), {"x": 1, "y": 2}], r"Sample 1 of the train set is x: int64 \[\], and the first is int64 \[1\]"),
        ([([1], 0), ([1, 2], 1)], r"Sample 1 of the train set is int64 \[2\], and the first is int64 \[1\]"),
        ([([1], 0), ([np.nan], 1)], "Sample 1 .* not finite"),
        ([("text", 0)], "Sample 0 .* unusable input"),
        ([([1], 0), ([1], -1)], "Sample 1 .* label -1"),
        ([([1], torch.ones(2)), ([1], torch.ones(3))], r"labels shaped \[2\] and \[3\]"),
        ([([1], {"a": 1})], "Sample 0 .* label of type dict"),
        ([([1], np.nan)], "Sample 0 .* label that is not finite"),
        ([{"x": 1, "label": 0, "y": 0}], "both 'label' and 'y'"),
        ([{"x": 1, "path": "a.png", "y": 0}], "at 'path', has an unusable input"),
        ([([1], 0), ([1], 0.5)], "labels mix"),
        ([([1], 0), ([1], 0)], "at least two"),
        ([([1], "a"), ([1], "a")], "at least two"),
    ],
)
def test_a_fault_is_named(dataset, message):
    with pytest.raises(UserError, match=message):
        load(dataset)
