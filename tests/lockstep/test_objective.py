import itertools

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss, recall_score

from lockstep.objective import Classification


def test_scores_equal_scikit_learn_and_plain_counting():
    logits, labels = 3 * torch.randn(5, 200, 3), torch.randint(3, (200,))
    voting = torch.rand(5, 200) < 0.4
    voting[2], logits[2] = False, torch.nan  # a member that diverged
    tally = Classification(("a", "b", "c")).tally(5)
    for part in (slice(0, 7), slice(7, 200)):
        tally.add(logits[:, part], labels[part], voting[:, part])
    scores = tally.scores()

    p, mask, y = logits.double().softmax(-1).numpy(), voting.numpy(), labels.numpy()
    counted = np.flatnonzero(mask.any(0))
    vote = np.array([p[mask[:, n], n].mean(0) for n in counted])
    choices, truth = vote.argmax(1), y[counted]
    assert scores.count == len(counted) < 200
    assert scores.loss == pytest.approx(log_loss(truth, vote))
    assert scores.accuracy == pytest.approx(accuracy_score(truth, choices))
    assert list(scores.per_class.values()) == pytest.approx(recall_score(truth, choices, average=None))
    for k in (0, 1, 3, 4):
        assert scores.member_loss[k] == pytest.approx(log_loss(y[mask[k]], p[k, mask[k]]))
        assert scores.member_accuracy[k] == pytest.approx(accuracy_score(y[mask[k]], p[k, mask[k]].argmax(1)))

    bins = [(vote.max(1) * 15).astype(int) == b for b in range(15)]
    gaps = [b.mean() * abs(vote.max(1)[b].mean() - (choices == truth)[b].mean()) for b in bins if b.any()]
    assert scores.calibration_error == pytest.approx(sum(gaps), rel=1e-5)
    pairs = [[a != b for a, b in itertools.combinations(p[mask[:, n], n].argmax(1), 2)] for n in counted]
    assert scores.disagreement == pytest.approx(np.mean([np.mean(unlike) if unlike else 0 for unlike in pairs]))
