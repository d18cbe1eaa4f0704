"""Running a command again."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file

from lockstep.core.errors import UserError
from lockstep.experiments.running.jobs import run_together
from lockstep.runs.folder import locked
from tests.support import MLP, VIT, cli, custom, job, rows, run, same_bits, summary, weights

NOISY = (
    f"{VIT} model.dropout=0.1 model.drop_path=0.2 model.backbone=[4] data.crop=1 data.flip=true data.mixup=0.2 "
    "data.val_fraction=0.2 train.ema=0.9 schedule=cosine schedule.warmup_steps=9 train.epochs=5 train.log_every=1 "
    "train.eval_every=3"
)
SHORT = f"{MLP} train.epochs=4 train.log_every=1 train.checkpoint_every=5"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def losses(folder):
    return [(row["step"], row["train/loss"]) for row in rows(folder)]


@pytest.mark.parametrize(
    ("variant", "stop"),
    [
        ("optimizer=lamb", 7),
        ("optimizer=lamb", 8),
        (
            "precision=fp8 precision.around=fp16_o2 precision.level=O3 "
            "precision.initial_scale=1048576 precision.growth_interval=3",
            8,
        ),
        pytest.param("precision=mxfp4 ensemble.size=2 ensemble.sampling=bootstrap", 7, marks=pytest.mark.slow),
    ],
    ids=["lamb in mid-epoch", "lamb at an epoch's end", "fp8", "ensemble"],
)
def test_twenty_steps_equal_two_runs_bit_for_bit(variant, stop):
    whole = run(f"{NOISY} {variant}", "whole")
    assert run(f"{NOISY} {variant} train.max_steps={stop}")["steps"] == stop
    resumed = run(f"{NOISY} {variant}")
    assert same_bits(*(load_file(f"{name}/checkpoints/step-000000020.safetensors") for name in ("run", "whole")))
    assert all(same_bits(weights("run", stem), weights("whole", stem)) for stem in ("model", "best"))
    assert losses("run") == losses("whole")
    measured = dict.fromkeys(("samples_per_second", "train_seconds", "peak_memory_bytes"))
    assert resumed | measured == whole | measured


def test_a_finished_run_is_left_alone_even_after_a_move():
    run(SHORT, "elsewhere")
    shutil.move("elsewhere", "run")
    before = contents("run")
    run(f"{SHORT} train.log_every=7 launcher=fused")
    assert contents("run") == before


def test_more_epochs_continue_a_finished_run():
    run(f"{SHORT} train.epochs=2")
    run(SHORT)
    run(SHORT, "whole")
    assert same_bits(weights("run"), weights("whole"))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("", "optimizer.lr=0.5 seed=1", r"seed: 0 there, 1 now\n  optimizer.lr: 0.02 there, 0.5 now"),
        ("", "precision=fp8", r"settings.\n  precision.name: fp32 there, fp8 now\nRestore"),
        ("schedule=cosine", "schedule=cosine train.epochs=9", "cosine schedule over train.epochs=4"),
        ("", "train.max_steps=3", "has taken 20 steps"),
    ],
)
def test_another_recipe_is_refused_and_nothing_is_touched(first, second, message):
    run(f"{SHORT} {first}")
    before = contents("run")
    with pytest.raises(UserError, match=message):
        run(f"{SHORT} {second}")
    assert contents("run") == before


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage):
    run(SHORT, "whole")
    run(f"{SHORT} train.max_steps=13")
    newest = Path("run/checkpoints/step-000000013.safetensors")
    newest.write_bytes(damage(newest.read_bytes()))
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 14, "train/lo')
    run(SHORT)
    assert "Resuming after step 10" in Path("run/train.log").read_text()
    assert same_bits(weights("run"), weights("whole"))
    assert losses("run") == losses("whole")


def test_a_full_disk_is_a_clear_error_that_keeps_the_last_checkpoint(monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(f"{SHORT} train.max_steps=5")
    before = contents("run/checkpoints")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(UserError, match="No space left on device"):
            run(SHORT)
    assert contents("run/checkpoints") == before
    assert run(SHORT)["status"] == "finished"


@pytest.mark.parametrize(
    ("number", "status", "steps"), [(signal.SIGTERM, 75, 11), (signal.SIGINT, 75, 11), (signal.SIGKILL, -9, 10)]
)
@pytest.mark.slow
def test_a_signal_loses_nothing(number, status, steps):
    overrides = f"{custom('Signalling')} train.epochs=4 train.log_every=1 train.checkpoint_every=5"
    assert cli(f"{overrides} output_dir=run", SIGNAL=str(int(number))).returncode == status
    assert summary("run")["status"] == ("interrupted" if status == 75 else "running")
    run(overrides)
    run(overrides, "whole")
    assert f"Resuming after step {steps}" in Path("run/train.log").read_text()
    assert same_bits(weights("run"), weights("whole"))
    assert losses("run") == losses("whole")


def test_a_second_process_on_a_live_folder_is_refused():
    with locked(Path("run")):
        result = cli("output_dir=run")
        assert [path.name for path in Path("run").iterdir()] == [".lock"]
    assert (result.returncode, "Another process is using run" in result.stderr) == (2, True)


@pytest.mark.parametrize("name", ["notes.txt", "config.yaml"])
def test_a_folder_that_holds_something_else_is_never_written_to(name):
    Path("run").mkdir()
    Path("run", name).write_text("lr: 1")
    with pytest.raises(UserError, match="something other than a Lockstep run"):
        run(SHORT)
    assert contents("run") == {Path("run", name): b"lr: 1"}


def test_a_run_that_is_refused_leaves_no_folder():
    with pytest.raises(UserError, match="MNIST is not under"):
        run("model=lenet data.download=false")
    assert not Path("run").exists()


def test_a_stack_whose_jobs_stopped_at_different_steps_resumes_each():
    jobs = [f"{SHORT} optimizer.momentum={momentum}" for momentum in (0, 0.5, 0.9)]
    for k, (overrides, stop) in enumerate(zip(jobs, (5, 5, 10), strict=True)):
        run(f"{overrides} train.max_steps={stop}", str(k))
    run_together([job(overrides, k) for k, overrides in enumerate(jobs)])
    for k, overrides in enumerate(jobs):
        assert summary(str(k))["test"]["loss"] == pytest.approx(run(overrides, f"alone{k}")["test"]["loss"], rel=1e-4)
