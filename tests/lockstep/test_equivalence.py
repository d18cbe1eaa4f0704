"""The statistics of a verdict, against SciPy's t-test and against simulated trainings."""

import doctest
import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from lockstep import UserError, verdict
from lockstep.core import equivalence

MARGIN = 0.0025


def losses(generator, seeds, gap, deviation):
    """The seeds differ by much more than the pairs do, as in real trainings."""
    baseline = 1.9 * (1 + 0.007 * generator.standard_normal(seeds))
    return baseline, baseline * (1 + gap + deviation * generator.standard_normal(seeds))


def test_a_higher_score_can_be_the_better_one():
    baseline, lower = [0.90, 0.91, 0.92], [0.81, 0.8191, 0.8279]
    result = verdict(baseline, lower, 0.01, higher_is_better=True)
    assert (result.outcome, result.gap) == ("worse", pytest.approx(0.1))
    assert verdict(baseline, lower, 0.01).outcome == "better"
    assert verdict(baseline, [0.9, math.inf, 0.9], 0.01, higher_is_better=True).outcome == "worse"


def test_the_interval_of_small_symmetric_gaps_is_scipys():
    baseline, gaps = np.full(6, 1.9), 1e-5 * np.array([-3, -1, 0, 2, 3, 5])
    candidate = baseline * (1 + gaps)
    expected = stats.ttest_1samp(gaps, 0).confidence_interval(0.9)
    result = verdict(baseline, candidate)
    assert result.interval == pytest.approx(tuple(expected), rel=1e-3)
    assert result.gap == pytest.approx(np.mean(expected))
    assert verdict(torch.tensor(baseline), map(float, candidate)) == result


def test_the_interval_of_many_noisy_losses_is_that_of_scipys_bootstrap():
    baseline, candidate = np.random.default_rng(0).normal(2, 0.2, (2, 1000))
    ratio = stats.bootstrap(
        (baseline, candidate),
        lambda ours, theirs, axis: theirs.mean(axis) / ours.mean(axis) - 1,
        paired=True,
        confidence_level=0.9,
        method="percentile",
        n_resamples=3000,
        random_state=0,
    )
    assert verdict(baseline, candidate).interval == pytest.approx(tuple(ratio.confidence_interval), abs=1e-3)


def normal(generator, shape, spread):
    return 1 + spread * generator.standard_normal(shape)


def log_normal(generator, shape, spread):
    return generator.lognormal(-(spread**2) / 2, spread, shape)


@pytest.mark.parametrize("seeds", [5, 30, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("noise", "shared", "of_baseline", "of_candidate"),
    [
        (normal, 0.01, 0, 0.001),
        (normal, 0, 0.1, 0.1),
        (log_normal, 0, 0.5, 0.5),
        (log_normal, 0.01, 0, 0.5),
        (log_normal, 0.5, 0, 0.002),
    ],
)
def test_at_the_margin_no_wrong_outcome_comes_in_over_6_percent(noise, shared, of_baseline, of_candidate, seeds):
    """The interval decides. One wholly below the true gap may say same or better, and one above it says worse."""
    generator = np.random.default_rng(3)
    both, ours, theirs = (noise(generator, (2000, seeds), spread) for spread in (shared, of_baseline, of_candidate))
    pairs = zip((both * ours).tolist(), (both * theirs * (1 + MARGIN)).tolist(), strict=True)
    low, high = np.array([verdict(*pair, margin=1e-9).interval for pair in pairs]).T
    assert max(np.mean(high < MARGIN), np.mean(low > MARGIN)) <= 0.06


@pytest.mark.parametrize(
    ("gaps", "outcome"),
    [
        ([0.0, 0.0, 0.0], "same"),
        ([0.0010, 0.0011, 0.0012], "same"),  # a significant difference, which does not matter
        ([-0.02, 0.0, 0.02], "undecided"),  # no significant difference, which shows nothing
        ([0.002, 0.003, 0.004], "undecided"),
        ([0.0], "undecided"),
        ([0.010, 0.011, 0.012], "worse"),
        ([-0.010, -0.011, -0.012], "better"),
        ([-0.5, math.nan, -0.5], "worse"),
        ([-math.inf], "worse"),
    ],
)
@pytest.mark.parametrize("loss", [2.0, -2.0])
def test_outcomes(gaps, outcome, loss):
    assert verdict([loss] * len(gaps), [loss + abs(loss) * gap for gap in gaps]).outcome == outcome


def test_dicts_are_paired_by_seed():
    assert verdict({1: 2.0, 2: 2.5, 3: 2.2}, {3: 3.3, 1: 3.0, 2: 3.7}) == verdict([2.0, 2.5, 2.2], [3.0, 3.7, 3.3])


def test_a_margin_that_looks_like_a_percentage_gets_a_warning():
    with pytest.warns(UserWarning, match=r"50% of the loss\. For 0\.5%, give 0\.005"):
        verdict([2.0, 2.1], [2.02, 2.13], 0.5)


def test_losses_that_the_seed_does_not_reach_are_one_sample():
    result = verdict([2.0] * 4, [2.001] * 4)
    assert (result.outcome, "deterministic=True" in result.reason) == ("undecided", True)
    assert verdict([2.0] * 4, [2.001] * 4, deterministic=True).outcome == "same"


@pytest.mark.filterwarnings("error")
def test_a_verdict_prints_as_a_sentence():
    assert str(verdict([1, 2], [1.1, 2.2])) == "worse: a gap of +10.00%, between +10.00% and +10.00%"
    assert str(verdict([1], [1.1])) == "undecided: a gap of +10.00%"
    assert str(verdict([1], [math.nan])) == "worse: the candidate diverged"


def outcomes_of_adding_seeds(gap, deviation, trials, **options):
    generator, found = np.random.default_rng(1), Counter()
    for _ in range(trials):
        baseline, candidate = losses(generator, 12, gap, deviation)
        looks = (verdict(baseline[:n], candidate[:n], MARGIN, **options).outcome for n in range(3, 13))
        found[next((outcome for outcome in looks if outcome != "undecided"), "undecided")] += 1 / trials
    return found


def test_looking_after_every_seed_keeps_the_error_rate_only_with_max_seeds(monkeypatch):
    monkeypatch.setattr(equivalence, "_more_seeds", lambda *_: None)  # which takes most of the time
    corrected = outcomes_of_adding_seeds(MARGIN, 0.001, 2000, max_seeds=12)
    assert 0.025 < corrected["same"] <= 0.06
    assert 0.025 < corrected["worse"] <= 0.06
    assert outcomes_of_adding_seeds(MARGIN, 0.001, 400)["same"] > 0.1
    assert outcomes_of_adding_seeds(0, 0.001, 200, max_seeds=12)["same"] > 0.98


def test_the_seeds_that_it_asks_for_decide_about_four_times_in_five():
    gaps = 0.001 + 0.003 * stats.zscore([-1, 0, 1], ddof=1)
    seeds = 3 + verdict([1, 1, 1], 1 + gaps).more_seeds
    generator = np.random.default_rng(0)
    decided = [verdict(*losses(generator, seeds, 0.001, 0.003)).outcome == "same" for _ in range(400)]
    assert 0.74 < np.mean(decided) < 0.88
    assert verdict([1, 1], [1.0015, 1.0035]).more_seeds is None
    few, many = (verdict([1, 1, 1], 1 + gaps, max_seeds=most).more_seeds for most in (3, 20))
    assert few == many > seeds


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1, 2], [1]), {}, "2 losses and the candidate 1"),
        (([], []), {}, "0 losses"),
        (([1, math.nan], [1, 1]), {}, "0 or not finite"),
        (([1, 0], [1, 1]), {}, "0 or not finite"),
        ((1.5, 1.5), {}, "one number for each seed"),
        ((torch.ones(2, 3), torch.ones(2, 3)), {}, "one number for each seed"),
        (({1: 2.0, 2: 2.1}, {1: 3.0, 3: 3.1}), {}, "dicts of the same seeds"),
        (([1, 2], {1.0, 2.0}), {}, "candidate is a set"),
        (([1, 1], [1, 1]), {"margin": 25}, "give 0.0025"),
        (([1, 1], [1, 1]), {"max_seeds": 2}, "from 3 to 1000"),
        (([1] * 4, [1] * 4), {"max_seeds": 3}, "Raise it"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(UserError, match=message):
        verdict(*arguments, **options)


def test_the_example_in_the_docstring():
    assert doctest.testmod(equivalence) == (0, 2)
