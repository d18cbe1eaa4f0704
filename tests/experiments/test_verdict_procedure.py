"""The error rates of a verdict's seeds, trends and tuning, on simulated trainings."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import linregress

from lockstep.core.trend import more_data, trend
from lockstep.experiments.sweeps.verdict.procedure import Axis, Cell, Question, add_seeds, best_value

MARGIN, SIMULATIONS = 0.0025, 2000
SIDES = Axis("side", {"a": "a", "b": "b"})
LENGTHS = Axis("length", {"1": 1, "4": 4, "16": 16})
PLAIN = Question(SIDES, MARGIN, range(20))
ACROSS = Question(SIDES, MARGIN, range(20), LENGTHS)


@pytest.fixture(autouse=True)
def without_estimates(monkeypatch):
    monkeypatch.setattr("lockstep.core.equivalence._more_seeds", lambda *_: None)  # which takes most of the time


def rounds(question, losses):
    cells = [cell for cell in question.cells if cell.value != "a"]
    return list(add_seeds(question, cells, lambda cells, seeds: {cell: losses[cell][:seeds] for cell in cells}))


def simulated(generator, gaps, deviations, places=LENGTHS.values):
    losses = {}
    for at, gap, deviation in zip(places, gaps, deviations, strict=True):
        losses[Cell("a", at)] = baseline = 1.9 * (1 + 0.007 * generator.standard_normal(20))
        losses[Cell("b", at)] = baseline * (1 + gap + deviation * generator.standard_normal(20))
    return losses


@pytest.mark.parametrize(("gap", "deviation"), [(MARGIN, 0.001), (-MARGIN, 0.0001)])
def test_with_the_true_gap_at_the_margin_it_says_same_in_at_most_6_percent(gap, deviation):
    generator = np.random.default_rng(2)
    last = (rounds(PLAIN, simulated(generator, [gap], [deviation], [""]))[-1] for _ in range(SIMULATIONS))
    assert 0.025 < Counter(found.verdicts[Cell("b")].outcome for found in last)["same"] / SIMULATIONS <= 0.06


def test_three_seeds_that_agree_are_not_yet_the_same():
    losses = {Cell("a"): [2.0, 2.1, 2.2, 2.3, 2.4], Cell("b"): [2.0001, 2.1, 2.2001, 2.3, 2.46]}
    found = [each.verdicts[Cell("b")] for each in rounds(Question(SIDES, MARGIN, range(5)), losses)]
    assert [(len(each.gaps), each.outcome) for each in found] == [(3, "undecided"), (5, "undecided")]


def last_trend(found):
    return next(each.trends["b"] for each in reversed(found) if each.trends)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gaps", "deviations", "wrong", "most"),
    [
        ([0.02] * 3, [0.01, 0.005, 0.002], ("grows", "shrinks"), 0.1),
        ([0.02, 0.02 + MARGIN / 2, 0.02 + MARGIN], [0.0005] * 3, ("flat",), 0.06),
    ],
)
def test_a_trend_is_seldom_called_what_it_is_not(gaps, deviations, wrong, most):
    generator = np.random.default_rng(3)
    found = [last_trend(rounds(ACROSS, simulated(generator, gaps, deviations))).outcome for _ in range(SIMULATIONS)]
    assert 0 < sum(map(found.count, wrong)) / SIMULATIONS <= most


@pytest.mark.parametrize(
    ("gaps", "outcome"),
    [([0.01, 0.02, 0.03], "grows"), ([0.03, 0.02, 0.01], "shrinks"), ([0.02] * 3, "flat"), ([0, 0.02, 0], "undecided")],
)
def test_each_trend(gaps, outcome):
    found = last_trend(rounds(ACROSS, simulated(np.random.default_rng(0), gaps, [0.0002] * 3)))
    assert (found.outcome, found.change) == (outcome, pytest.approx(gaps[-1] - gaps[0], abs=5e-4))
    assert (found.seeds >= 5 or outcome != "flat", bool(found.reason)) == (True, outcome == "undecided")


def test_the_change_is_that_of_the_least_squares_line():
    positions, gaps = [0, 1, 5, 6], [0.01, 0.03, 0.02, 0.06]
    pairs = [([2.0, 2.1, 2.2], np.multiply([2.0, 2.1, 2.2], 1 + gap)) for gap in gaps]
    assert trend(positions, pairs, MARGIN, 20).change == pytest.approx(6 * linregress(positions, gaps).slope)


def test_seeds_go_only_where_the_answer_is_open():
    found = rounds(ACROSS, simulated(np.random.default_rng(0), [MARGIN, 0.05, 0.1], [0.001] * 3))
    assert found[0].trends["b"].outcome == "grows"
    assert [set(each.verdicts) for each in found[1:]] == [{Cell("b", "1")}] * 8


def test_the_data_that_closes_a_gap_is_read_between_the_lengths_and_never_beyond():
    def loss(tokens):
        return [1.7 + 40 * tokens**-0.3]

    lengths = [1e6, 4e6, 16e6]
    found = more_data(lengths, [(loss(each), loss(each / 1.5)) for each in lengths])
    assert found == [pytest.approx(0.5, abs=0.02), pytest.approx(0.5, abs=0.02), None]
    assert more_data(lengths, [([2.2], [2.3]), ([2.0], [2.1]), ([1.9], [2.15])]) == [None] * 3


RATES = Axis("rate", {str(rate): rate for rate in (4, 1, 2, 8, 16)})


@pytest.mark.parametrize(
    ("grid", "costs", "choice"),
    [
        (RATES, [3, 5, 4, 2, 9], ("8", None)),
        (RATES, [3, 1, 2, 4, 5], ("1", "lower")),
        (RATES, [3, 5, 4, 2, 1], ("16", "higher")),
        (RATES, [3, 1, 1, 4, 5], ("2", None)),
        (Axis("decay", {"0": 0, "0.1": 0.1}), [1, 2], ("0", None)),
        (Axis("schedule", {"cosine": "cosine", "linear": "linear"}), [2, 1], ("linear", None)),
    ],
)
def test_the_best_value_and_the_way_to_widen_the_grid(grid, costs, choice):
    assert best_value(grid, {value: (cost,) for value, cost in zip(grid.values, costs, strict=True)}) == choice


@pytest.mark.slow
def test_tuning_among_equal_values_does_not_make_a_candidate_better():
    """The candidate's true gap is at the margin. Only it has a use for the key, so only it could gain from luck."""
    question = Question(SIDES, MARGIN, range(5), tuned=Axis("kind", dict.fromkeys("pqrstuvw", "")), seeds_to_tune=3)
    generator, outcomes = np.random.default_rng(4), Counter()
    for _ in range(SIMULATIONS):
        baseline = 1.9 * (1 + 0.002 * generator.standard_normal(1003))
        losses = {kind: baseline * (1 - MARGIN + 0.002 * generator.standard_normal(1003)) for kind in "pqrstuvw"}
        for name, seeds in ("fresh", question.tuning_seeds), ("reused", question.seeds[:3]):
            best = best_value(question.tuned, {kind: (of[seeds].mean(),) for kind, of in losses.items()}).value
            found = rounds(question, {Cell("a"): baseline, Cell("b"): losses[best]})[-1].verdicts[Cell("b")]
            outcomes[name] += found.outcome == "better"
    assert outcomes["fresh"] / SIMULATIONS <= 0.06 < outcomes["reused"] / SIMULATIONS
