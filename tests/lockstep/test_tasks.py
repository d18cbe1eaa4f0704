import itertools

import numpy as np
import pytest
import torch
from sklearn.metrics import (
    accuracy_score,
    log_loss,
    mean_absolute_error,
    r2_score,
    recall_score,
    root_mean_squared_error,
)

from lockstep.tasks.classification import Classification
from lockstep.tasks.regression import Regression


def test_scores_equal_scikit_learn_and_plain_counting():
    logits, labels = 3 * torch.randn(5, 200, 3), torch.randint(3, (200,))
    voting = torch.rand(5, 200) < 0.4
    voting[2], logits[2] = False, torch.nan  # a member that diverged
    task = Classification(("a", "b", "c"))
    totals = task.no_totals(5)
    for part in (slice(0, 7), slice(7, 200)):
        task.add(totals, logits[:, part], labels[part], voting[:, part])
    scores = task.scores(totals)

    p, mask, y = logits.double().softmax(-1).numpy(), voting.numpy(), labels.numpy()
    counted = np.flatnonzero(mask.any(0))
    vote = np.array([p[mask[:, n], n].mean(0) for n in counted])
    choices, truth = vote.argmax(1), y[counted]
    assert scores.vote["count"] == len(counted) < 200
    assert scores.vote["loss"] == pytest.approx(log_loss(truth, vote))
    assert scores.vote["accuracy"] == pytest.approx(accuracy_score(truth, choices))
    assert list(scores.vote["per_class"].values()) == pytest.approx(recall_score(truth, choices, average=None))
    for k in (0, 1, 3, 4):
        assert scores.members["loss"][k] == pytest.approx(log_loss(y[mask[k]], p[k, mask[k]]))
        assert scores.members["accuracy"][k] == pytest.approx(accuracy_score(y[mask[k]], p[k, mask[k]].argmax(1)))

    bins = [(vote.max(1) * 15).astype(int) == b for b in range(15)]
    gaps = [b.mean() * abs(vote.max(1)[b].mean() - (choices == truth)[b].mean()) for b in bins if b.any()]
    assert scores.vote["calibration_error"] == pytest.approx(sum(gaps), rel=1e-5)
    pairs = [[a != b for a, b in itertools.combinations(p[mask[:, n], n].argmax(1), 2)] for n in counted]
    assert scores.vote["disagreement"] == pytest.approx(np.mean([np.mean(unlike) if unlike else 0 for unlike in pairs]))


def test_regression_scores_are_in_the_targets_units():
    truth = torch.randn(60)
    guesses = truth + 0.5 * torch.randn(4, 60)
    voting = torch.tensor([True, True, False, True])[:, None].expand(4, 60)
    task = Regression(unit=7.0)
    totals = task.no_totals(4)
    for part in (slice(0, 7), slice(7, 60)):
        task.add(totals, guesses[:, part, None], truth[part], voting[:, part])
    scores = task.scores(totals)

    y, each = 7 * truth.numpy(), 7 * guesses[[0, 1, 3]].numpy()
    expected = {
        "rmse": root_mean_squared_error(y, each.mean(0)),
        "mae": mean_absolute_error(y, each.mean(0)),
        "r2": r2_score(y, each.mean(0)),
        "disagreement": each.std(0, ddof=1).mean(),
    }
    assert {key: scores.vote[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert scores.members["rmse"][3] == pytest.approx(root_mean_squared_error(y, each[2]), rel=1e-5)
