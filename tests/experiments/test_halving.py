"""Successive halving, against the whole grid trained without it."""

import csv
import math
import shutil
import signal
import tempfile
from pathlib import Path
from statistics import fmean
from unittest import mock

import optuna
import pytest

from lockstep.experiments import builders
from lockstep.experiments.running import jobs
from tests.lockstep.runs.kills import call_and_kill, hurried
from tests.support import MLP, distance, rows, run, same_bits, summary, weights

pytestmark = pytest.mark.usefixtures("without_pages")

# 4 steps in an epoch, so the rungs of 9 settings are after 4 and 12 steps.
JOB = f"{MLP} model.dropout=0.1 data.val_fraction=0.2 metric=loss schedule=cosine train.epochs=9"
SWEEP = f"train -m accelerator=cpu {JOB}"
GRID = "optimizer.lr=0.003,0.1,0.03 optimizer.momentum=0,0.9,0.5"
HALVING = f"{SWEEP} search=halving output_dir=out"
ON_DIGITS = "train -m accelerator=cpu data=digits data.val_fraction=0.2 train.epochs=1 search=halving output_dir=out"


def table(folder="out"):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


def steps(folder="out"):
    return [int(row["steps"]) for row in table(folder)]


def halved(folder, jobs, seeds=1, rungs=(4, 12), end=36):
    """The step at which each job should stop, from the curves of a sweep that stopped none."""
    losses = [{row["step"]: row.get("val/loss") for row in rows(f"{folder}/{job}")} for job in range(jobs)]
    going, stops = range(0, jobs, seeds), {}
    for step in rungs:
        ranked = sorted((fmean(own[step] for own in losses[first : first + seeds]), first) for first in going)
        stops |= dict.fromkeys(going, step)
        going = [first for _, first in ranked[: math.ceil(len(ranked) / 3)]]
    stops |= dict.fromkeys(going, end)
    return [stops[job - job % seeds] for job in range(jobs)]


@pytest.mark.pages
def test_the_worst_settings_stop_with_all_their_seeds_and_the_stacks_shrink(command):
    grid = "launcher=fused launcher.max_jobs=10 " + GRID + " seed=0,1"
    with mock.patch("lockstep.report.pages._write"):
        assert command(f"{SWEEP} {grid} train.eval_every=4 output_dir=whole")[0] == 0
    with mock.patch.object(builders, "build", wraps=builders.build) as build:
        status, output = command(f"{HALVING} {grid}")
    assert (status, steps()) == (0, halved("whole", 18, seeds=2)), output
    assert [len(call.args[0]) for call in build.call_args_list] == [10, 8, 6, 2]
    assert [row["status"] for row in table()] == ["finished" if own == 36 else "stopped" for own in steps()]
    winner = steps().index(36)
    assert distance(weights(f"out/{winner}"), weights(f"whole/{winner}")) < 1e-5
    page = Path("out/report.html").read_text()
    assert all(words in page for words in ("Who stopped when", "16 stopped", "1/9 (9)", "1/3 (3)", "end (1)"))
    assert "A search stopped it at 1/9 of its length" in command(f"report run=out/{steps().index(4)}")[1]


def test_a_survivor_is_its_solo_run_and_a_stopped_job_can_become_it(command):
    rest = "train.ema=0.5 train.min_accuracy=0 train.max_steps=34"  # so the rung is between two validations
    rates = ["0.003", "0.1", "0.03"]
    assert command(f"{HALVING} {rest} optimizer.lr={','.join(rates)}")[0] == 0
    assert sorted(steps()) == [11, 11, 34]
    assert command(f"{SWEEP} {rest} optimizer.lr={','.join(rates)} output_dir=out")[0] == 0
    assert {row["status"] for row in table()} == {"finished"}
    for job, rate in enumerate(rates):
        alone = run(f"{JOB} {rest} optimizer.lr={rate}", rate)
        assert all(same_bits(weights(f"out/{job}", stem), weights(rate, stem)) for stem in ("model", "best"))
        assert summary(f"out/{job}").keys() == alone.keys()
        assert [row for row in rows(f"out/{job}") if row["step"] != 11] == [r for r in rows(rate) if r["step"] != 11]


def test_the_gate_judges_only_the_survivors_and_lengths_may_differ(command):
    status, _ = command(f"{HALVING.replace('epochs=9', 'epochs=18,9,3')} train.min_accuracy=1")
    assert (status, sorted(row["status"] for row in table())) == (1, ["failed", "stopped", "stopped"])
    for row, length in zip(table(), (72, 36, 12), strict=True):
        assert int(row["steps"]) == (length if row["status"] == "failed" else length // 3)


def test_a_higher_accuracy_wins_and_a_diverged_job_drops_out(command):
    status, _ = command(f"{ON_DIGITS} launcher=fused optimizer.lr=1e-9,1e30,0.1")
    assert (status, [row["status"] for row in table()]) == (1, ["stopped", "diverged", "finished"])


def test_added_settings_compete_with_the_recorded_scores(command):
    arguments = f"{HALVING} launcher=fused search.rungs=1"
    assert command(f"{arguments} optimizer.lr=0.003,0.1,0.03")[0] == 0
    before = steps()
    best = table()[before.index(36)]["optimizer.lr"]
    # Nearly the winner's rate, and so one of the best two of four.
    assert command(f"{arguments} optimizer.lr=0.003,0.1,0.03,{best}0001")[0] == 0
    assert steps() == [*before, 36]
    for change, message in (("train.max_steps=30", "are shares of train.max_steps"), ("train.ema=0.5", "train.ema")):
        status, output = command(f"{arguments} optimizer.lr=0.003,0.1,0.03 {change}")
        assert (status, message in output, steps()) == (2, True, [*before, 36])


def test_jobs_that_a_failure_kept_from_a_rung_get_their_turn(command):
    def failing(configs):
        if configs[0].optimizer.lr == 0.1:
            raise MemoryError
        return run_together(configs)

    run_together = jobs.run_together
    with mock.patch.object(jobs, "run_together", failing):
        assert command(f"{ON_DIGITS} optimizer.lr=1e-9,0.01,0.1")[0] == 1
    assert [row["status"] for row in table()] == ["stopped", "finished", "failed"]
    assert command(f"{ON_DIGITS} optimizer.lr=1e-9,0.01,0.1")[0] == 0
    assert [row["status"] for row in table()] == ["stopped", "finished", "finished"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seed=0,1", "needs settings to choose from"),
        (f"{GRID} data.val_fraction=0", "Give it a validation split"),
        (f"{GRID} search.factor=1", "search.factor must be"),
        (f"{GRID} hydra/sweeper=basic", "needs Lockstep's own sweeper"),
        (f"{GRID} +search.share=0.5", "sets search.share itself"),
        (f"{GRID} search=optuna search.rungs=1 search.batch=1", "has only one"),
    ],
)
def test_mistakes(command, arguments, message):
    status, output = command(f"{HALVING} {arguments}")
    assert (status, message in output, any(Path().rglob("summary.json"))) == (2, True, False), output


@pytest.mark.slow
def test_optuna_is_told_which_trials_were_pruned_and_resumes(command):
    arguments = f"{SWEEP} launcher=fused search=optuna search.rungs=2 search.batch=6 output_dir=out"
    arguments += " optimizer.lr=tag(log,interval(1e-3,1))"
    assert command(f"{arguments} search.trials=12")[0] == 0
    before = table()
    with mock.patch.object(optuna.Study, "tell", autospec=True, side_effect=optuna.Study.tell) as tell:
        assert command(f"{arguments} search.trials=18")[0] == 0
    assert (table()[:12], sorted(steps()[12:])) == (before, [4, 4, 4, 4, 12, 36])
    for trial, row in zip(tell.call_args.args[0].trials, table(), strict=True):
        assert trial.state.name == {"stopped": "PRUNED", "finished": "COMPLETE"}[row["status"]]
        assert trial.value == float(row["val/loss"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    ["hydra/launcher=joblib hydra.launcher.n_jobs=1", "launcher=slurm launcher.wait=true"],
)
def test_other_launchers_decide_alike(command, launcher, request):
    if "slurm" in launcher:
        request.getfixturevalue("cluster")
    grid = "optimizer.lr=0.003,0.1"
    assert command(f"{SWEEP} {grid} train.eval_every=4 output_dir=whole")[0] == 0
    status, output = command(f"{HALVING} {grid} {launcher}")
    assert (status, steps()) == (0, halved("whole", 2, rungs=[12])), output


@pytest.mark.slow
def test_kills_change_no_decision(command):
    """Each command is killed at a later write than the last, until one gets through."""
    arguments = f"{HALVING} launcher=fused optimizer.lr=0.003,0.1,0.03,0.3"
    with hurried(), tempfile.TemporaryFile("w+") as output:
        assert command(arguments)[0] == 0
        shutil.move("out", "unbroken")
        for at in range(7, 1000, 23):
            if call_and_kill(arguments, output, signal.SIGKILL, at) != -signal.SIGKILL:
                shutil.rmtree("out")
                break
            assert command(arguments)[0] == 0
            assert steps() == steps("unbroken")
            assert all(distance(weights(f"out/{job}"), weights(f"unbroken/{job}")) < 1e-5 for job in range(4))
            shutil.rmtree("out")
    assert at > 150
