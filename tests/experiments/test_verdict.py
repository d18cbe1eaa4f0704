"""The verdict command."""

import csv
import json
import math
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import load_file

from lockstep import UserError, verdict
from lockstep.core.trend import Trend
from tests.support import MLP, TINY_DATA, cli, custom, run, summary

VERDICT = "verdict accelerator=cpu output_dir=v"
SHORT = f"{MLP} train.epochs=2"
WIDE = "verdict.margin=0.5 verdict.max_seeds=3 optimizer.lr=0.05 train.epochs=3"
pytestmark = pytest.mark.usefixtures("without_pages")


def report(folder="v"):
    return json.loads(Path(folder, "verdict.json").read_text())


def findings(*keys):
    return [tuple(candidate[key] for key in keys) for candidate in report()["candidates"]]


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("v").glob("*/summary.json")}


def test_a_baseline_that_has_learnt_nothing_shows_nothing(command):
    arguments = f"{VERDICT} {SHORT} precision=fp32,bf16 verdict.margin=0.01 verdict.max_seeds=3"
    status, output = command(f"{arguments} optimizer.lr=1e-6")
    assert (status, findings("outcome")) == (1, [("undecided",)])
    assert "The untrained model would be the same too" in findings("reason")[0][0]
    assert "The untrained model would be the same too" in output
    assert (command(f"{arguments} output_dir=learnt")[0], report("learnt")["candidates"][0]["reason"]) == (0, None)


def test_a_loss_that_grows_with_the_batch_does_not_make_small_batches_better(command):
    Path("pairs.py").write_text(
        "import torch\n"
        "def views(): return list(torch.randn(160, 2, 4))\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(4, 4)\n"
        "    def forward(self, x):\n"
        "        first, second = super().forward(x).unbind(1)\n"
        "        return torch.nn.functional.cross_entropy(first @ second.T, torch.arange(len(x)))\n"
    )
    own = "data=custom data._target_=pairs.views model=custom model._target_=pairs.Net train.epochs=1"
    assert command(f"{VERDICT} {own} train.batch_size=32,8")[0] == 1
    ((outcome, gap, reason),) = findings("outcome", "gap", "reason")
    assert (outcome, gap < -0.2, "measure different things" in reason) == ("undecided", True, True)


def test_a_precision_that_misses_most_of_the_model_shows_nothing(command):
    Path("experts.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.experts = torch.nn.Parameter(torch.randn(2, 128, 32) / 20)\n"
        "        self.head = torch.nn.Linear(32, 4)\n"
        "    def forward(self, x): return self.head((x.flatten(1) @ self.experts.tanh()).sum(0))\n"
    )
    own = f"{TINY_DATA} model=custom model._target_=experts.Net precision=fp32,mxfp8 output_dir=moe"
    assert command(f"{VERDICT} {own} {WIDE}")[0] == 1
    (found,) = report("moe")["candidates"]
    assert (found["outcome"], found["coverage"]) == ("undecided", pytest.approx(3 * 32 * 4 / (3 * 32 * 4 + 2 * 8192)))
    assert "experts" in found["reason"]
    assert command(f"{VERDICT} {own.replace('fp32,mxfp8', 'mxfp8,fp32')} {WIDE}")[0] == 1
    assert report("moe")["candidates"][0]["reason"] == found["reason"]


@pytest.mark.slow
def test_a_baseline_with_other_micro_batches_is_not_reused(command):
    arguments = f"{VERDICT} {SHORT} model.batch_norm=true optimizer.lr=0.02,1e-9 verdict.max_seeds=3"
    command(f"{arguments} train.accumulate=4")
    accumulated, before = report()["baseline"], stamps()
    command(arguments)
    command(f"{arguments} output_dir=fresh")
    assert accumulated["losses"] != report()["baseline"]["losses"] == report("fresh")["baseline"]["losses"]
    assert before.items() < stamps().items()
    command(f"{arguments} train.accumulate=4")
    assert (report()["baseline"], len(stamps())) == (accumulated, 12)


@pytest.mark.parametrize(
    ("arguments", "refused"),
    [
        ("data=digits data.seed=1,0", True),
        ("data=spirals ensemble.size=1 data.noise=0.02,0.1", True),
        ("data=csv data.path=t.csv data.target=y data.test_fraction=0.2,0.3", True),
        ("data=text data.path=t.txt model=gpt model.width=8 model.heads=1 data.test_fraction=0.1,0.2", True),
        ("data=digits data.seed=1,0 verdict.allow_other_test=true", False),
        ("data=digits data.val_fraction=0,0.2", False),
        ("data=csv data.path=t.csv,more.csv data.target=y data.test_path=test.csv", False),
        ("data=csv data.path=t.csv data.target=y data.seed=1 model.init_from=null,start", True),
        ("data=csv data.path=t.csv data.target=y data.ignore=[],[a]", False),
        ("data=text data.path=t.txt model=gpt model.width=8 model.heads=1 data.context=8,12", False),
    ],
)
def test_losses_of_different_test_sets_are_not_compared(command, arguments, refused, monkeypatch):
    for name, rows in {"t.csv": range(90), "more.csv": range(200), "test.csv": range(200, 230)}.items():
        lines = (f"{i * 37 % 101 / 7},{i * 11 % 53 / 3},{i // 45 % 2}\n" for i in rows)
        Path(name).write_text("a,b,y\n" + "".join(lines))
    if "start" in arguments:
        command("train data=csv data.path=t.csv data.target=y train.max_steps=0 accelerator=cpu output_dir=start")
    Path("t.txt").write_text(" ".join(str(i**3) for i in range(700)))
    monkeypatch.setattr("lockstep.experiments.sweeps.runner.Runner.run", mock.Mock(side_effect=UserError("It trains.")))
    output = command(f"{VERDICT} {arguments}")[1]
    assert ("differ in their test sets" if refused else "It trains.") in output


def test_each_outcome_and_the_runs_behind_it(command):
    rates = "optimizer.lr=0.002,0.00201,0,0.02,1e30"
    status, output = command(f"{VERDICT} {SHORT} {rates} seed=7 verdict.margin=0.01")
    assert status == 1
    assert findings("overrides", "outcome") == [
        (["optimizer.lr=0.00201"], "same"),
        (["optimizer.lr=0"], "worse"),
        (["optimizer.lr=0.02"], "better"),
        (["optimizer.lr=1e+30"], "worse"),
    ]
    assert "It diverged on 3 of 3 seeds" in output
    assert "A longer or larger run may differ" in output
    assert "it could have missed a failure on up to" in output

    same = report()["candidates"][0]
    baseline, candidate = (
        [run(f"{SHORT} optimizer.lr={lr} seed={seed}", f"{lr}-{seed}")["test"]["loss"] for seed in range(7, 12)]
        for lr in (0.002, 0.00201)
    )
    expected = verdict(baseline, candidate, 0.01, max_seeds=20)
    assert (same["seeds"], same["gap"], tuple(same["interval"])) == (5, expected.gap, expected.interval)
    assert [summary(f"v/{job}")["test"]["loss"] for job in same["jobs"]] == same["losses"] == candidate


@pytest.mark.slow
def test_only_the_undecided_get_more_seeds_and_a_resume_keeps_every_job(command):
    arguments = f"{VERDICT} {SHORT} launcher=fused"
    assert command(f"{arguments} optimizer.lr=0.02,0.0200001,0.021 verdict.margin=0.1")[0] == 0
    first, gap = stamps(), abs(findings("gap")[1][0])

    status, output = command(f"{arguments} optimizer.lr=0.02,0.0200001,0.021 verdict.margin={gap} verdict.max_seeds=6")
    assert (status, findings("outcome", "seeds")) == (1, [("same", 5), ("undecided", 6)])
    assert "optimizer.lr=0.021 is undecided." in output
    assert len(stamps()) == 6 + 5 + 6
    assert first.items() < stamps().items()

    before = stamps()
    assert command(f"{arguments} optimizer.lr=0.021,0.02 verdict.margin=0.1")[0] == 0
    assert stamps() == before
    with Path("v/results.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 17

    assert "holds a run with other settings" in command(f"{arguments} optimizer.lr=0.02,0.021 train.ema=0.5")[1]
    assert "a sweep over other keys" in command(f"{arguments} optimizer.momentum=0,0.5")[1]
    assert "other than a Lockstep sweep" in command(f"train -m {SHORT} seed=0,1 output_dir=v")[1]
    assert (stamps(), findings("outcome")) == (before, [("same",)])


def test_a_group_with_a_key_that_the_baseline_lacks(command):
    status, output = command(f"{VERDICT} {SHORT} precision=fp32,mxfp4 precision.exclude=[head] {WIDE}")
    assert (status, findings("overrides", "outcome")) == (0, [(["precision=mxfp4"], "same")])
    assert findings("coverage") == [(pytest.approx(256 / 268),)]
    assert "95.5%" in output
    assert summary("v/1")["precision"]["layers"] == ["hidden.0.linear"]
    assert "scored in fp32" in output
    assert "For 0.5%, give 0.005." in output
    assert report()["caveats"] == []


def test_a_candidates_weights_are_also_scored_in_the_baselines_precision(command, monkeypatch):
    arguments = f"{VERDICT} {SHORT} precision=int8,mxfp4 {WIDE}"
    command(arguments)
    baseline, (found,) = report()["baseline"], report()["candidates"]
    losses = []
    for job in found["jobs"]:
        command(f"evaluate run=v/{job} precision=int8 accelerator=cpu output={job}.json")
        losses.append(json.loads(Path(f"{job}.json").read_text())["test"]["loss"])
    assert found["gap"] != found["gap_unquantized"] == pytest.approx(sum(losses) / sum(baseline["losses"]) - 1)

    monkeypatch.setattr("lockstep.experiments.using.scoring.score", mock.Mock(side_effect=MemoryError("too large")))
    command(arguments)
    assert report()["candidates"] == [found]
    status, output = command(arguments.replace("int8,mxfp4", "mxfp4,int8"))
    assert (status, findings("gap_unquantized"), "too large" in output) == (0, [(None,)], True)


def test_another_score_than_the_loss(command):
    arguments = f"{VERDICT} model=mlp data=digits train.max_steps=10 metric=accuracy verdict.max_seeds=3"
    status, output = command(f"{arguments} optimizer.lr=0.01,0,0.0100000001 optimizer=adam verdict.margin=0.001")
    assert (status, findings("outcome"), "Test accuracy against" in output) == (1, [("worse",), ("undecided",)], True)
    baseline, (untrained, alike) = report()["baseline"], report()["candidates"]
    assert baseline["losses"] == [summary(f"v/{job}")["test"]["accuracy"] for job in baseline["jobs"]]
    assert untrained["gap"] == pytest.approx(1 - sum(untrained["losses"]) / sum(baseline["losses"]))
    assert "with one test sample" in alike["reason"]


@pytest.mark.slow
@pytest.mark.pages
def test_across_lengths_half_the_rate_needs_twice_the_data(command, monkeypatch):
    """Plain SGD at a small rate follows the gradient's flow, on which only the rate times the steps counts."""
    monkeypatch.setattr("lockstep.report.verdict_page.PALETTE", ["black"])
    sgd = f"{MLP} optimizer=sgd optimizer.momentum=0 schedule=constant optimizer.lr=0.02,0.01 verdict.max_seeds=3"
    status, output = command(f"{VERDICT} {sgd} train.epochs=8,2,5 verdict.across=train.epochs")
    assert (status, findings("at", "outcome")) == (1, [(2, "worse"), (5, "worse"), (8, "worse")])
    assert findings("more_data") == [(pytest.approx(1, abs=0.05),), (None,), (None,)]
    (trend,) = report()["trends"]
    assert (trend["outcome"], "optimizer.lr=0.01 at train.epochs=8 is worse" in output) == ("grows", True)
    weights = sum(map(torch.numel, load_file("v/0/model.safetensors").values()))
    samples = int(re.search(r"(\d+) train,", output)[1])
    assert findings("samples_per_parameter") == [(epochs * samples / weights,) for epochs in (2, 5, 8)]
    page = Path("v/report.html").read_text()
    assert "The gap across train.epochs" in page
    assert "no room for optimizer.lr=0.01 at train.epochs=8." in page


def test_values_that_give_one_training_show_no_trend(command):
    across = "schedule=cosine train.max_steps=900,901 verdict.across=train.max_steps"
    assert (
        "stages of one schedule" in command(f"{VERDICT} {SHORT} train.accumulate=1,2 {across} verdict.max_seeds=3")[1]
    )
    assert findings("outcome") == [("same",), ("same",)]
    assert [(of["outcome"], "give the same trainings" in of["reason"]) for of in report()["trends"]] == [
        ("undecided", True)
    ]


@pytest.mark.slow
@pytest.mark.pages
def test_each_side_gets_its_best_rate_and_an_edge_of_the_grid_is_undecided(command):
    tuned = "optimizer=sgd,adam data.val_fraction=0.3 verdict.tune=optimizer.lr verdict.tuning_seeds=1"
    arguments = f"{VERDICT} {SHORT} {tuned} verdict.max_seeds=3"
    status, output = command(f"{arguments} optimizer.lr=1e-5,0.001,0.03")
    assert (status, findings("outcome", "seeds")) == (1, [("undecided", 0)])
    assert "The baseline does best at optimizer.lr=0.03, at the edge of the grid. Add a higher value." in output

    before = stamps()
    command(f"{arguments} optimizer.lr=1e-5,0.001,0.03,30")
    assert before.items() < stamps().items()
    assert len(stamps()) == 2 * 4 + 2 * 3
    for side in report()["baseline"], *report()["candidates"]:
        scores = {of["value"]: summary(f"v/{of['jobs'][0]}").get("val", {"loss": math.inf}) for of in side["trials"]}
        assert side["tuned"] == min(scores, key=lambda value: scores[value]["loss"])
        configs = [yaml.safe_load(Path(f"v/{job}/config.yaml").read_text()) for job in side["jobs"]]
        assert [(of["seed"], of["optimizer"]["lr"]) for of in configs] == [(seed, side["tuned"]) for seed in range(3)]
        assert yaml.safe_load(Path(f"v/{side['trials'][0]['jobs'][0]}/config.yaml").read_text())["seed"] == 1000
    assert "The large dot is the chosen value" in Path("v/report.html").read_text()


@pytest.mark.slow
def test_the_best_value_may_be_null(command):
    tuned = "train.clip_norm=1e-12,null verdict.tune=train.clip_norm verdict.tuning_seeds=1 data.val_fraction=0.3"
    output = command(f"{VERDICT} {MLP} train.epochs=1 train.log_every=1,2 {tuned} verdict.max_seeds=3")[1]
    assert "The baseline does best at train.clip_norm=null." in output


def test_an_edit_to_the_model_since_the_baseline_ran_stops_it_or_is_a_caveat(command):
    file = Path("judged_net.py")
    file.write_text("from torch import nn\n\ndef net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n")
    own = "data=digits model=custom model.file=judged_net.py model._target_=net train.max_steps=1"
    arguments = f"{VERDICT} {own} optimizer.lr=0.01,0.02 verdict.max_seeds=3"
    command(arguments)
    assert report()["caveats"] == []
    file.write_text(file.read_text().replace("10))", "10), nn.Tanh())"))
    del sys.modules["_lockstep_custom_judged_net"]
    assert command(arguments)[0] == 2
    command(f"{arguments} allow_changed_code=true")
    (caveat,) = report()["caveats"]
    assert "judged_net.py has changed since some jobs ran" in caveat


def test_a_change_without_any_effect_is_pointed_out(command):
    status, output = command(f"{VERDICT} {SHORT} train.log_every=1,2")
    assert (status, "Every score is exactly the baseline's" in output) == (0, True)


def test_a_baseline_that_diverges_decides_nothing(command):
    status, output = command(f"{VERDICT} {SHORT} optimizer.lr=1e30,0.01")
    assert (status, findings("outcome", "gap", "seeds")) == (1, [("undecided", None, 0)])
    assert "Job 0, of the baseline, diverged" in output


@pytest.mark.slow
def test_a_candidate_that_crashes_is_undecided_until_it_has_run(command):
    arguments = f"{VERDICT} {custom('Crashing')} train.epochs=1 +model.fragile=false,true"
    Path("broken").touch()
    status, output = command(arguments)
    assert (status, findings("outcome"), "planted crash" in output) == (1, [("undecided",)], True)
    Path("broken").unlink()
    assert (command(arguments)[0], findings("outcome", "error")) == (0, [("same", None)])


@pytest.mark.slow
def test_a_decided_candidate_that_crashes_on_a_seed_for_its_trend_is_undecided_again(command, monkeypatch):
    procedure = "lockstep.experiments.sweeps.verdict.procedure"
    monkeypatch.setattr(f"{procedure}._SEEDS_FOR_SAME", 3)
    monkeypatch.setattr(f"{procedure}.trend", lambda *_: Path("broken").touch() or Trend())
    across = "train.epochs=1,2 verdict.across=train.epochs verdict.max_seeds=4"
    status, output = command(f"{VERDICT} {custom('Crashing')} +model.fragile=false,true {across}")
    assert "train.epochs=2 is the same" in output
    assert (status, findings("outcome")) == (1, [("undecided",), ("undecided",)])
    assert all("failed" in error for (error,) in findings("error"))


@pytest.mark.slow
def test_its_jobs_can_go_through_slurm(cluster):
    queued = "launcher=slurm launcher.wait=true verdict.max_seeds=3"
    result = cli(f"output_dir=v {SHORT} {queued} precision=fp32,bf16 verdict.margin=0.01", "verdict")
    assert (result.returncode, findings("outcome", "seeds")) == (0, [("same", 3)]), result.stderr
    assert findings("gap") != findings("gap_unquantized") == [(pytest.approx(0, abs=0.01),)]
    assert "1 candidate against precision=fp32" in Path("v/report.html").read_text()


def test_a_script_cannot_be_rescored_in_a_low_precision(command):
    status, output = command("verdict precision=fp8,nvfp4 script.score=loss verdict.rescore=true -- python a.py")
    assert (status, "Make fp32 the baseline" in output) == (2, True), output


def test_it_shows_its_config(command):
    status, output = command("verdict --cfg job")
    assert (status, "max_seeds: 20" in output) == (0, True)


@pytest.mark.slow
def test_an_interrupted_verdict_resumes(command):
    arguments = f"{custom('Signalling')} train.epochs=4 optimizer.lr=0.01,0.0101 verdict.margin=0.1"
    assert cli(f"output_dir=v {arguments}", "verdict", SIGNAL=str(int(signal.SIGTERM))).returncode == 75
    assert (report()["status"], findings("outcome")) == ("interrupted", [("undecided",)])
    assert "not finished" in Path("v/report.html").read_text()
    assert command(f"{VERDICT} {arguments}")[0] == command(f"{VERDICT} {arguments} output_dir=whole")[0] == 0
    assert report() == report("whole")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("precision=fp8", "sweeps none"),
        ("precision=fp32,fp8 optimizer.lr=1,2", "sweeps precision and optimizer.lr"),
        ("precision=fp32,fp8 seed=0,1", "adds seeds itself"),
        ("precision=fp32,fp32", "has a value twice"),
        ("optimizer.lr=interval(0,1)", "List the baseline"),
        ("precision=fp32,fp8 verdict.across=train.epochs", "which this command does not sweep"),
        ("precision=fp32,fp8 train.epochs=1,2 verdict.across=epochs", "Write verdict.across=train.epochs."),
        ("train.epochs=1,2 verdict.across=train.epochs", "sweeps no other"),
        ("train.epochs=1,2 optimizer.lr=1,2,3 verdict.across=optimizer.lr verdict.tune=optimizer.lr", "both name"),
        ("train.epochs=1,2 optimizer.lr=1,2 verdict.tune=optimizer.lr", "Give three or more"),
        ("train.epochs=1,2 optimizer.lr=1,2,3 verdict.tune=optimizer.lr", "data.val_fraction=0.1"),
        (
            "data=digits data.val_fraction=0.1 train.epochs=1,2 data.seed=1,2,3 verdict.tune=data.seed",
            "their test sets",
        ),
        ("train.epochs=1,0", "train.epochs must be"),
        ("train.epochs=1,2 verdict.margin=25", "verdict.margin must be less than 1, not 25. It is a share"),
        ("train.epochs=1,2 verdict.max_seeds=2", "verdict.max_seeds must be"),
        ("train.epochs=1,2 verdict.seeds=2", "Nearest: verdict.max_seeds"),
        ("train.epochs=1,2 sensitivity.batches=2", "is only for the sensitivity command"),
        ("train.epochs=1,2 launcher=slurm", "launcher.wait=true"),
        ("train.epochs=1,2 hydra/sweeper=basic", "Drop hydra/sweeper"),
    ],
)
def test_a_mistake_stops_it_before_the_first_job(command, arguments, message):
    status, output = command(f"{VERDICT} {arguments}")
    assert (status, message in output) == (2, True), output
    assert not list(Path().glob("v/*/config.yaml"))
