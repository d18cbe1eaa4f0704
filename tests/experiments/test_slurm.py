"""launcher=slurm, on a real cluster of two nodes."""

import csv
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.ranks import lead
from tests.support import MLP, ROOT, TINY_DATA, cli, custom, rows, run, same_bits, summary, weights

slow = pytest.mark.slow
SLURM = "launcher=slurm accelerator=cpu"
OWN_MODEL = """
from torch import nn
def Net(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(128, {}), nn.Linear({}, num_classes))
"""


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, [log.read_text() for log in Path().rglob("*.out")]
        time.sleep(0.2)


def is_idle():
    return not subprocess.run(["squeue", "--noheader"], capture_output=True, check=True).stdout


def partition(state):
    subprocess.run(["scontrol", "update", "partition=debug", f"state={state}"], check=True)


def test_a_dry_run_prints_the_script_and_writes_nothing(command):
    keys = "launcher.partition='a;b' launcher.account=lab launcher.minutes=90 launcher.gpus=2 launcher.memory=16G"
    status, script = command(f"train -m {SLURM} launcher.dry_run=true {keys} launcher.setup=[pwd] seed=0,1,2")
    assert (status, list(Path().iterdir())) == (0, [])
    flags = [
        "partition='a;b'",
        "account=lab",
        "time=90",
        "gpus-per-node=2",
        "mem=16G",
        "array=0-2%3",
        "signal=USR2@120",
    ]
    assert [flag for flag in flags if f"#SBATCH --{flag}\n" not in script] == []
    assert "\npwd\n" in script


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("launcher.partition='a#b'", "one word"),
        ("launcher.memory=lots", "such as 16G"),
        ("launcher.nproc=4 launcher.gpus=2", "need a GPU each"),
        ("launcher.minutes=1", "launcher.grace=120"),
        ("output_dir=100%", "would misread"),
        ("model=lenet data.download=false", "MNIST is not under"),
        (custom("Smal"), "Nearest: Small"),
    ],
)
def test_mistakes_show_before_anything_is_queued(command, arguments, message):
    status, output = command(f"train {SLURM} {arguments}")
    assert (status, message in output) == (2, True), output
    assert list(Path().glob("outputs/*")) == []


@slow
def test_a_sweep_on_two_nodes_survives_a_requeue(cluster):
    recipe = f"{custom('OnOneRank')} train.epochs=4 train.log_every=1 precision=fp8 data.flip=true train.ema=0.5"
    warning = str(int(signal.SIGUSR2))  # as at the time limit, but to one rank of whichever job gets there first
    result = cli(f"-m {SLURM} launcher.nodes=2 launcher.wait=true {recipe} seed=0,1 output_dir=sweep", FAULT=warning)
    assert result.returncode == 0, (result.stdout, result.stderr, [log.read_text() for log in Path().rglob("*.out")])
    assert re.search(r"Submitted jobs (\d+)_0 \1_1\.", result.stdout)
    logs = [Path(f"sweep/{job}/train.log").read_text() for job in "01"]
    assert sorted("Resuming after step" in log for log in logs) == [False, True]
    for job in "01":
        lead(2, run, f"{recipe} seed={job}", f"whole{job}")
        assert same_bits(weights(f"sweep/{job}"), weights(f"whole{job}"))
        assert rows(f"sweep/{job}") == rows(f"whole{job}")


@slow
def test_queued_jobs_run_the_code_that_was_submitted_and_the_report_follows_them(cluster, command):
    Path("mine.py").write_text(OWN_MODEL.format(5, 5))
    arguments = f"-m {SLURM} {TINY_DATA} model=custom model._target_=mine.Net optimizer.lr=0.01,1e30,0.02"
    arguments += " launcher.gpus=1 launcher.memory=1G launcher.cpus=1 output_dir=sweep"
    partition("DOWN")
    try:
        assert cli(arguments.replace(",0.02", "")).returncode == 0
        assert cli(arguments.replace("0.01,1e30,0.02", "0.02,0.01,1e30")).stdout.count("is in the queue already") == 2
        assert "3 jobs: 3 queued" in command("report run=sweep")[1]
        Path("mine.py").write_text(OWN_MODEL.format(7, 7))
        Path("experiments").mkdir()
        Path("experiments/__init__.py").write_text("raise SystemExit('edited')")
        subprocess.run(["scancel", summary("sweep/2")["slurm_job"]], check=True)
    finally:
        partition("UP")
    until(lambda: "running" in command("report run=sweep")[1])
    until(is_idle)
    with Path("sweep/results.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["finished", "diverged", "failed"]
    assert "was cancelled or killed" in command("report run=sweep")[1]
    assert weights("sweep/0")["1.weight"].shape == (5, 128)


@slow
def test_a_cancelled_job_saves_and_stays_cancelled(cluster):
    assert cli(f"{SLURM} {MLP} launcher.nproc=2 engine=deepspeed train.epochs=100000 output_dir=run").returncode == 0
    until(Path("run/metrics.jsonl").exists)
    subprocess.run(["scancel", summary("run")["slurm_job"]], check=True)
    until(is_idle)
    found = summary("run")
    assert (found["status"], found["engine"], found["world_size"]) == ("interrupted", "zero2", 2)


@slow
def test_a_job_that_slurm_refuses_leaves_no_folder(cluster, command):
    status, output = command(f"train {SLURM} {MLP} launcher.partition=nowhere output_dir=run")
    assert (status, "nowhere" in output, Path("run").exists()) == (2, True, False), output


@slow
def test_ones_own_script_resumes_when_it_is_requeued(cluster):
    train = f"{sys.executable} -m experiments.train accelerator=cpu {custom('Signalling')} train.epochs=4"
    Path("job.sh").write_text(
        "#!/bin/bash\n"
        f'[ -n "$SLURM_RESTART_COUNT" ] || export SIGNAL={int(signal.SIGTERM)}\n'
        f'set -f; {train} || scontrol requeue "$SLURM_JOB_ID"\n'
    )
    subprocess.run(["sbatch", "--requeue", "job.sh"], env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)
    until(lambda: any("Resuming after step 11" in log.read_text() for log in Path().glob("outputs/*/train.log")))
    until(is_idle)
    (folder,) = Path("outputs").iterdir()
    assert summary(folder)["status"] == "finished"


@slow
def test_ones_own_srun(cluster):
    command = ["srun", "--nodes=2", sys.executable, "-m", "experiments.train", "accelerator=cpu", *MLP.split()]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True, timeout=240)
    (folder,) = Path("outputs").iterdir()
    assert summary(folder)["world_size"] == 2


@slow
def test_the_tasks_of_ones_own_srun_divide_a_fused_sweep(cluster, command):
    sweep = f"-m launcher=fused accelerator=cpu {MLP} train.epochs=2 optimizer=sgd seed=0,1 optimizer.lr=0.05,0.1"
    srun = ["srun", "--nodes=2", sys.executable, "-m", "experiments.train", *sweep.split(), "output_dir=tasks"]
    subprocess.run(srun, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True, timeout=240)
    assert command(f"train {sweep} output_dir=alone")[0] == 0
    for job in range(4):
        found = summary(f"tasks/{job}")
        assert (found["engine"], found["world_size"]) == ("member_parallel", 2)
        assert same_bits(weights(f"tasks/{job}"), weights(f"alone/{job}"))


@slow
def test_a_parity_check_waits_for_its_job(cluster):
    result = cli(f"{SLURM} {MLP} launcher.nodes=2", "parity")
    assert (result.returncode, "Parity holds" in result.stdout) == (0, True), result.stderr
