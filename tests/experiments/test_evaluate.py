import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support import MLP, VIT, custom, run

pytestmark = pytest.mark.usefixtures("without_pages")


def scores(command, arguments):
    status, output = command(f"evaluate run=run output=scores.json accelerator=cpu {arguments}")
    assert status == 0, output
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize(
    "overrides",
    [
        f"{MLP} model.batch_norm=true train.ema=0.5 data.val_fraction=0.2",
        f"{VIT} precision=fp8 precision.around=fp16_o2 precision.level=O3 train.ema=0.5",
        f"{MLP} precision=fp8 ensemble.size=3",
        "optimizer.lr=1e6",  # some members diverge
    ],
)
def test_a_moved_run_scores_as_its_summary_says(command, overrides):
    trained = run(f"{overrides} train.max_steps=12", "elsewhere")
    shutil.move("elsewhere", "run")
    found = scores(command, "")
    assert (found["test"], found.get("val")) == (trained["test"], trained.get("val"))


def test_splitting_the_data_anew_is_refused(command):
    run("model=mlp data=digits data.seed=3 train.max_steps=0")
    for overrides, key in (("data=digits", "data.seed=3"), ("data.val_fraction=0.2", "data.val_fraction=0.0")):
        status, output = command(f"evaluate run=run {overrides}")
        assert (status, f"run had {key}, " in output) == (2, True), output
    assert command("evaluate run=run data=digits data.seed=3")[0] == 0
    assert command("evaluate run=run data.seed=4 data.duplicates=ignore")[0] == 0


@pytest.mark.parametrize(
    "data",
    ["data=csv data.path=t.csv data.target=y", "data=text data.path=t.csv data.context=8 model=gpt model.width=8"],
)
def test_a_larger_test_split_of_ones_own_data_is_refused(command, data):
    Path("t.csv").write_text("a,b,y\n" + "".join(f"{i * 37 % 101 / 7},{i * 11 % 53 / 3},{i % 2}\n" for i in range(90)))
    run(f"{data} train.max_steps=0")
    status, output = command("evaluate run=run data.test_fraction=0.5")
    assert (status, "trained on" in output) == (2, True), output


def test_fewer_bits_move_the_score_further(command):
    trained = run(f"{MLP} model.batch_norm=true data.test_size=400 train.max_steps=12")["test"]["loss"]
    found = {name: scores(command, f"precision={name}") for name in ("fp16", "fp8", "mxfp4")}
    gaps = [abs(each["test"]["loss"] - trained) / trained for each in found.values()]
    assert 0 < gaps[0] < gaps[1] < gaps[2] < 0.3
    assert found["fp8"]["precision"]["layers"] == ["hidden.0.linear", "head"]
    assert scores(command, "precision=fp8 precision.margin=14")["test"]["loss"] != found["fp8"]["test"]["loss"]


def test_a_sweep_gives_a_table_of_what_each_command_gives_alone(command):
    run(f"{MLP} train.max_steps=4")
    status, output = command(
        "evaluate -m run=run accelerator=cpu precision=fp32,fp8 precision.exclude=[head] output=all.json"
    )
    assert (status, "precision=fp32 ignores" in output, "coverage" in output) == (0, True, True), output
    found = json.loads(Path("all.json").read_text())["evaluations"]
    for entry, rest in zip(found, ("", "precision.exclude=[head]"), strict=True):
        (override,) = entry.pop("overrides")
        assert entry == scores(command, f"{override} {rest}")
        assert re.search(rf"{entry['precision']['name']} +{entry['test']['loss']:#.4g}", output)


def test_best_weights(command):
    trained = run(f"{MLP} data.val_fraction=0.2 train.eval_every=1")
    assert trained["best"]["step"] < trained["steps"]
    assert scores(command, "weights=best")["test"]["loss"] == trained["best"]["test"]["loss"]


def test_a_custom_class_is_built_only_when_allowed(command):
    trained = run(f"{custom('Awkward')} train.max_steps=2")
    status, output = command("evaluate run=run")
    assert (status, "tests.custom_models.Awkward" in output) == (2, True)
    assert scores(command, "allow_custom=true")["test"] == trained["test"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "add run=DIR"),
        ("run=nowhere", "There is no run in nowhere"),
        ("run=run weights=best", "data.val_fraction"),
        ("run=run precison=fp8", "Nearest: precision"),
        ("run=run precision=fp9", "Nearest: precision=fp8"),
        ("run=run precision.margin=1", "no key precision.margin with precision=fp32"),
        ("run=run precision=fp8,fp16", "one value"),
        ("-m run=run precision=fp8,fp9", "Nearest: precision=fp8"),
        ("-m run=run,nowhere", "There is no run in nowhere"),
        ("-m run=run precision=fp32,bf16 precision.margin=1", "no key precision.margin"),
        ("-m run=run precision.margin=interval(0,1)", "List the values"),
        ("--verbose run=run", "no option --verbose"),
        ("run=run data=digits", "has other classes than the run"),
    ],
)
def test_mistakes(command, arguments, message):
    run(f"{MLP} train.max_steps=0")
    status, output = command(f"evaluate {arguments}")
    assert (status, message in output) == (2, True), output


def test_weights_of_another_model_are_refused(command):
    run(f"{MLP} train.max_steps=0")
    run(f"{MLP} train.max_steps=0 model.hidden=[3]", "other")
    Path("other/model.safetensors").replace("run/model.safetensors")
    status, output = command("evaluate run=run")
    assert (status, "does not fit the model" in output) == (2, True), output
