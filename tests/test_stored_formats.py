"""Run folders that releases have written, which every later one must open whole. Never rewrite a fixture."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, distance, rows, run, summary, weights

RECIPE = (
    "data=synthetic data.size=20 data.test_size=8 data.shape=[1,4,4] data.classes=3 data.val_fraction=0.2 model=mlp "
    "model.hidden=[6] model.batch_norm=true optimizer=adamw train.batch_size=8 train.epochs=4 train.ema=0.5 "
    "ensemble.size=2 precision=fp8 precision.history=4 precision.level=O3 precision.loss_scale=dynamic "
    "train.log_every=1"
)


@pytest.fixture(params=["format-1/everything"])
def stored(request):
    """Written by RECIPE with train.max_steps=5."""
    shutil.copytree(ROOT / "tests/fixtures" / request.param, "run")


def test_it_scores_as_its_summary_says_and_gets_its_page(stored, command):
    assert command("evaluate run=run accelerator=cpu output=scores.json")[0] == command("report run=run")[0] == 0
    found, then = json.loads(Path("scores.json").read_text())["test"], summary("run")["test"]
    assert (found["accuracy"], found["loss"]) == (then["accuracy"], pytest.approx(then["loss"], rel=1e-3))
    assert "<svg" in Path("run/report.html").read_text() or "<img" in Path("run/report.html").read_text()


def test_it_resumes_as_if_it_had_never_stopped(stored):
    before = weights("run")
    assert run(RECIPE)["steps"] == run(RECIPE, "whole")["steps"] == 8
    assert "Resuming after step 5" in Path("run/train.log").read_text()
    assert [row["step"] for row in rows("run")] == list(range(1, 9))
    resumed, whole = ({name: t - before[name] for name, t in weights(of).items()} for of in ("run", "whole"))
    assert distance(resumed, whole) < 0.01
