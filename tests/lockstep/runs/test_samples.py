import itertools
import pickle

import numpy as np
import pytest
import torch
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

from lockstep.training.evaluation import EvalSamples

VOTING = torch.tensor([[True, True, True], [True, False, True]])


def members(features, outputs):
    """Two runs of three linear members. The one that does not vote has diverged."""
    weights = torch.randn(6, features, outputs)
    weights[4] = torch.nan
    return lambda inputs: (inputs.flatten(1).double() @ weights.double()).float()


def gathered(inputs, labels, predict, classes, batch=64, ranks=1):
    shares = [EvalSamples(VOTING, classes) for _ in range(ranks)]
    for share, x, y in zip(itertools.cycle(shares), inputs.split(batch), labels.split(batch)):
        share.add(x, y, predict(x))
    first, *others = pickle.loads(pickle.dumps(shares))
    for other in others:
        first.merge(other)
    return first.tensors(predict)


def vote(predict, inputs, run):
    return predict(inputs).double().softmax(-1).unflatten(0, (2, 3))[run, VOTING[run]].mean(0)


def test_confusion_calibration_and_worst_mistakes_are_those_of_each_runs_vote():
    inputs, labels, predict = torch.randn(300, 1, 2, 2), torch.randint(5, (300,)), members(4, 5)
    for run, file in enumerate(gathered(inputs, labels, predict, 5)):
        probabilities = vote(predict, inputs, run)
        confidence, choices = probabilities.max(-1)
        matrix = np.zeros((5, 5))
        matrix[*file["confusion"][:, :2].T.numpy()] = file["confusion"][:, 2]
        assert (matrix == confusion_matrix(labels, choices)).all()

        count, sure, hits = file["calibration"][file["calibration"][:, 0] > 0].T
        expected = calibration_curve(choices == labels, confidence, n_bins=15)
        np.testing.assert_allclose([hits / count, sure / count], expected, rtol=1e-5)

        worst = probabilities[range(300), labels].argsort()[:16]
        assert torch.equal(file["worst/inputs"], inputs[worst].half())
        assert torch.equal(file["worst/prediction"], choices[worst])


@pytest.mark.parametrize(("shape", "classes"), [((3, 4, 4), 4), ((2,), 3), ((7,), 0)])
def test_batches_and_ranks_do_not_matter_even_if_a_rank_has_no_batch(shape, classes):
    inputs, predict = torch.randn(700, *shape), members(np.prod(shape), classes or 1)
    labels = torch.randint(classes, (700,)) if classes else torch.randn(700)
    whole = gathered(inputs, labels, predict, classes, batch=700)
    torch.testing.assert_close(gathered(inputs, labels, predict, classes, batch=300, ranks=4), whole)


def test_the_sample_of_a_split_in_class_order_has_many_classes_and_small_pictures():
    labels = torch.arange(200) // 20
    (file, _) = gathered(torch.randn(200, 2, 128, 32), labels, lambda x: torch.randn(6, len(x), 10), 10)
    assert len(file["sample/label"].unique()) > 5
    assert file["sample/inputs"].shape == (16, 1, 64, 16)


def test_a_right_answer_is_never_among_the_worst_mistakes():
    labels = torch.tensor([0, 0, 1, 0])
    (file, _) = gathered(torch.randn(4, 1, 2, 2), labels, lambda x: torch.tensor([1.0, 0.0]).expand(6, 4, 2), 2)
    assert file["worst/label"].tolist() == [1]


def test_the_boundary_is_the_vote_and_its_disagreement_at_each_point():
    inputs, predict = torch.randn(50, 2) * torch.tensor([1, 5]), members(2, 3)
    for run, file in enumerate(gathered(inputs, torch.randint(3, (50,)), predict, 3)):
        side = len(file["boundary/probabilities"])
        xs, ys = (torch.linspace(*ends, side) for ends in file["boundary/extent"].tolist())
        row = torch.stack([xs, ys[70].expand(side)], 1)
        assert (file["boundary/probabilities"][70] - vote(predict, row, run)).abs().max() < 1e-3
        choices = predict(row).argmax(-1).unflatten(0, (2, 3))[run, VOTING[run]]
        unlike = torch.stack([a != b for a, b in itertools.combinations(choices, 2)]).float().mean(0)
        assert unlike.any()
        assert (file["boundary/disagreement"][70] - unlike).abs().max() < 1e-3


def test_a_regression_pairs_each_target_with_the_mean_of_the_living_members():
    inputs, labels, predict = torch.randn(40, 3), torch.arange(40.0), members(3, 1)
    (_, file) = gathered(inputs, labels, predict, 0)
    expected = predict(inputs)[[3, 5], :, 0].mean(0)
    assert sorted(file["sample/label"].tolist()) == labels.tolist()
    torch.testing.assert_close(file["sample/prediction"], expected[file["sample/label"].long()])
