"""How often a run evaluates and logs where the user has not said."""

import shutil
from pathlib import Path

import pytest
import yaml

from lockstep.training.loop import steps_between_evaluations, steps_between_logs
from tests.support import MLP, ROOT, rows, run


@pytest.mark.parametrize("epoch", [1, 3, 12, 391, 5000])
@pytest.mark.parametrize("epochs", [1, 3, 10, 39, 80, 2000])
def test_a_run_of_any_length_gets_enough_validations_and_points_and_a_long_one_no_more_than_before(epoch, epochs):
    steps = epoch * epochs
    interval = steps_between_evaluations("auto", epoch, steps, steps, validates=True)
    longest = steps_between_evaluations(None, epoch, steps, steps, validates=True)
    assert min(steps, 10) <= steps // interval <= max(40, steps // longest)
    assert epochs < 10 or interval % epoch == 0
    assert min(steps, 30) <= steps // steps_between_logs("auto", steps) <= max(75, steps // 100)


def test_an_early_end_keeps_the_validations_of_the_whole_run_if_that_leaves_enough():
    assert [steps_between_evaluations("auto", 100, 8000, last, True) for last in (8000, 3000, 200)] == [400, 400, 20]


def test_a_short_run_that_overfits_finds_its_best_weights():
    overrides = (
        "data=spirals data.size=48 data.test_size=8 data.noise=9.0 data.val_fraction=0.5 metric=loss "
        "optimizer=adam optimizer.lr=0.03 ensemble.size=1 train.batch_size=8 train.epochs=40"
    )
    found = run(overrides)
    assert sum("val/loss" in row for row in rows("run")) == 20
    assert sum("train/loss" in row for row in rows("run")) >= 30
    assert found["best"]["val"]["loss"] < 0.8 * found["val"]["loss"]


def test_more_logged_points_cost_no_more_readings_of_quantised_layers():
    run(f"{MLP} precision=fp8 train.max_steps=4")
    assert [any(key.startswith("fp8/") for key in row) for row in rows("run")] == [False, False, False, True]


def test_a_stored_run_keeps_its_intervals():
    shutil.copytree(ROOT / "tests/fixtures/format-1/one-model", "run")
    run(yaml.safe_load((ROOT / "tests/fixtures/format-1/commands.json").read_text())["one-model"])
    settings = yaml.safe_load(Path("run/config.yaml").read_text())["train"]
    assert (settings["eval_every"], settings["log_every"]) == (None, 100)
