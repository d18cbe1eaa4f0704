"""What goes wrong around a command: its output, its limits, its files, and a scheduler that starts it again."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from lockstep.core.errors import UserError, machine_errors
from tests.support import MLP, ROOT, run, summary

pytestmark = pytest.mark.usefixtures("without_pages")

QUIET = f"{MLP} accelerator=cpu"
PRINTS = """
import sys
from lockstep.experiments import cli
from lockstep.experiments.running import interruption
from lockstep.report.console import console

def work():
    for _ in range(3):
        print("a model's own line" * 1000)
        console.print("a message")
    if sys.argv[1] == "result":
        interruption.require_output()
    open("done", "w").close()

cli.run(work)
"""


@pytest.mark.parametrize(
    ("kind", "redirection", "status"),
    [("work", ">/dev/full", 0), ("work", ">&-", 0), ("result", "| true", 0), ("result", ">/dev/full", 2)],
)
def test_lost_output_ends_no_work_and_a_lost_result_is_an_error(kind, redirection, status):
    script = f'set -o pipefail; "$0" -c "$1" {kind} {redirection}'
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(["bash", "-c", script, sys.executable, PRINTS], env=environment, capture_output=True)
    assert (result.returncode, Path("done").exists()) == (status, not status), result.stderr
    assert b"Traceback" not in result.stderr
    assert (b"No space left" in result.stderr) == ("full" in redirection)


def test_a_tab_in_a_config_file_is_told_with_its_line(command):
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text("# @package _global_\ntrain:\n\tepochs: 1\n")
    status, said = command("train --config-dir own experiment=mine")
    assert (status, "mine.yaml" in said, "line 3" in said, "spaces" in said) == (2, True, True, True), said


def test_a_model_that_no_memory_holds_is_a_short_error(command):
    status, said = command(f"train {QUIET} model.hidden=[2000000000] data.shape=[3,128,128] output_dir=run")
    assert (status, "not enough memory" in said, Path("run").exists()) == (2, True, False), said


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "not enough memory. CUDA"),
        (OSError(errno.EMFILE, "Too many open files", "x"), "ulimit -n"),
        (PermissionError(errno.EACCES, "Permission denied", "run/config.yaml"), "run/config.yaml: Permission denied"),
    ],
)
def test_what_the_machine_lacks_is_a_mistake(error, message):
    with pytest.raises(UserError, match=message), machine_errors():
        raise error


def test_any_other_error_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="a bug"), machine_errors():
        raise RuntimeError("a bug")


def test_an_optimizer_that_needs_a_closure_trains():
    lbfgs = f"{MLP} optimizer=custom optimizer._target_=torch.optim.LBFGS +optimizer.max_iter=3 train.batch_size=40"
    before, after = (run(f"{lbfgs} train.max_steps={steps}", str(steps))["test"]["loss"] for steps in (0, 5))
    assert after < before


def test_more_fused_jobs_than_may_be_open_files_train_in_several_stacks(command, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (68, 68))
    monkeypatch.setattr("resource.setrlimit", lambda *_: None)
    status, said = command(f"train -m launcher=fused {QUIET} train.max_steps=1 seed=range(6) output_dir=s")
    assert (status, "6 jobs in 2 stacks" in said) == (0, True), said


def test_names_that_are_not_utf_8_are_read_and_shown(command):
    name = os.fsdecode(b"caf\xe9")
    for number in range(10):
        Path("photos", "ab"[number % 2], name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number).save(Path("photos", "ab"[number % 2], name, f"{number}.png"))
    run("data=folder data.path=photos data.shape=[1,2,2] model=mlp model.hidden=[4] train.max_steps=1")
    status, said = command("predict run=run input=photos output=out.csv")
    assert status == 0, said
    assert "a/caf\\xe9/0.png" in Path("out.csv").read_text(encoding="utf-8")
    Path("run").rename(name)
    status, said = command(f"predict run={name} input=photos output=out.csv")
    assert (status, "caf\\xe9 is not. Rename" in said) == (2, True)


def test_a_requeued_script_resumes_each_of_its_commands(command, monkeypatch):
    def script():
        return [command(f"train {QUIET} train.max_steps=2 seed={seed}")[1] for seed in (0, 1)]

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    script()
    folders = sorted(Path("outputs").iterdir())
    for folder in folders:
        (folder / "summary.json").unlink()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert all("Resuming after step 2" in said for said in script())
    assert [summary(folder)["status"] for folder in sorted(Path("outputs").iterdir())] == ["finished"] * 2

    monkeypatch.delenv("SLURM_RESTART_COUNT")  # as when a command is typed twice in one interactive job
    assert "Training to step 2" in command(f"train {QUIET} train.max_steps=2 seed=0")[1]
    assert len(list(Path("outputs").iterdir())) == 3
