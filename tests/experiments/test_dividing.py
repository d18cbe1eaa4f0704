"""How a fused sweep chooses between a stack, turns and processes, and what its processes do when things go wrong."""

import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from hydra.core.hydra_config import HydraConfig

from lockstep.engines.memory import needed_bytes
from lockstep.experiments.executors import Job, dividing
from lockstep.launch import processes
from tests.custom_models import Small, is_a_step
from tests.experiments.test_sweep import SWEEP, table
from tests.support import MLP, TINY_DATA, config, distance, run, same_bits, start, summary, weights

FUSED = f"{SWEEP} launcher=fused"
IMAGES = "data=synthetic data.size=128 data.test_size=8 data.shape=[1,28,28] train.epochs=200"
LENET = f"{IMAGES} model=lenet"
SPIRALS = "ensemble.size=1"
SCHEDULER = "schedule=custom schedule._target_=torch.optim.lr_scheduler.ConstantLR"
GIB = 2**30

pytestmark = [pytest.mark.filterwarnings("ignore:.*use of fork"), pytest.mark.usefixtures("without_pages")]


@pytest.fixture
def divide(monkeypatch):
    """Of stacks that are given as (overrides, jobs), on a machine of so many cores and bytes."""

    def of(*stacks, cores=2, memory=1000 * GIB):
        monkeypatch.setattr(dividing, "usable_cores", lambda: cores)
        monkeypatch.setattr(dividing, "free_bytes", lambda _: memory)
        monkeypatch.setattr(dividing, "can_fork", lambda: True)
        numbers, estimated = iter(range(10_000)), []
        for overrides, count in stacks:
            own = config(f"launcher=fused {overrides}")
            estimated.append(([Job(own, next(numbers)) for _ in range(count)], dividing.estimate(own)))
        division = dividing.divide(estimated)
        assert sorted(job.number for part in division.parts for job in part) == list(range(next(numbers)))
        return division

    return of


@pytest.mark.parametrize(
    ("stacks", "cores", "count", "sizes", "said"),
    [
        ([(LENET, 8)], 2, 2, [4, 4], "members in turn, as vmap would be slower"),
        ([(SPIRALS, 256)], 4, 4, [64] * 4, "vmapped stacks"),
        ([(MLP, 8)], 64, 1, [8], "more would end no sooner, and vmapped stacks"),
        ([(f"{LENET} train.max_steps=2", 8)], 2, 1, [8], "more would end no sooner"),
        ([(LENET, 2)], 64, 1, [2], "more would end no sooner"),  # two processes would leave 62 cores idle
        ([(LENET, 8)], 1, 1, [8], "only one core"),
        ([(f"{LENET} launcher.nproc=1 launcher.stack=true", 8)], 2, 1, [8], "nproc=1, and vmapped stacks"),
        ([(f"{MLP} launcher.stack=false", 8)], 2, 1, [8], "in turn, as launcher.stack=false"),
        ([(f"{MLP} {SCHEDULER}", 8)], 1, 1, [8], "in turn, as each has a scheduler"),
        ([(f"{LENET} model.hidden={width}", 1) for width in (10, 20, 30, 40)], 2, 2, [1] * 4, "one model at a time"),
    ],
)
def test_the_choice_follows_the_work_and_the_cores(divide, stacks, cores, count, sizes, said):
    division = divide(*stacks, cores=cores)
    assert (division.processes, list(map(len, division.parts))) == (count, sizes)
    assert said in division.explanation


def test_what_does_not_fit_the_memory_trains_in_parts(divide):
    footprint = dividing.estimate(config(LENET)).footprint
    memory = needed_bytes(footprint, torch.device("cpu"), 8)
    division = divide((LENET, 32), memory=memory)
    assert (division.processes, "no room for more" in division.explanation) == (1, True)
    assert 1 < max(map(len, division.parts)) < 8


@pytest.mark.parametrize(
    ("affinity", "threads", "quota", "usable"),
    [(8, 8, "max 100000", 8), (3, 8, None, 3), (8, 2, None, 2), (8, 8, "450000 100000", 4), (8, 8, "5000 100000", 1)],
)
def test_only_the_cores_that_the_process_may_use_count(monkeypatch, affinity, threads, quota, usable):
    monkeypatch.setattr(processes, "cores", lambda: affinity)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(processes, "_CPU_QUOTA", Path("cpu.max"))
    if quota:
        Path("cpu.max").write_text(quota)
    assert processes.usable_cores() == usable


def test_a_process_with_another_thread_is_not_forked():
    ended = threading.Event()
    threading.Thread(target=ended.wait).start()
    try:
        assert not processes.can_fork()
    finally:
        ended.set()


def test_members_in_turn_have_the_bits_of_their_solo_runs(command):
    status, output = command(f"{FUSED} launcher.stack=false {MLP} train.epochs=1 seed=0,1")
    assert (status, summary("sweep/1")["engine"]) == (0, "in_turn"), output
    run(f"{MLP} train.epochs=1 seed=1")
    assert same_bits(weights("sweep/1"), weights("run"))


@pytest.fixture
def two_processes(monkeypatch):
    """However little work there is. They are forked whatever idle threads other tests have left."""
    monkeypatch.setattr(dividing, "usable_cores", lambda: 2)
    monkeypatch.setattr(dividing, "can_fork", lambda: not torch.accelerator.is_available())
    monkeypatch.setattr(dividing, "_FORK", -1000)
    monkeypatch.setattr(dividing, "_SPAWN", -1000)
    monkeypatch.setattr(Faulty, "steps", 0)


class Faulty(Small):
    """Does once what the file `fault` says, in the tenth pass of the training that begins with job 0."""

    steps = 0

    def forward(self, x):
        self.misbehave(is_a_step(x) and HydraConfig.get().job.num == 0)
        return super().forward(x)

    @classmethod
    def misbehave(cls, counts):
        cls.steps += counts
        if cls.steps == 10 and counts and Path("fault").exists():
            fault = Path("fault").read_text()
            Path("fault").unlink()
            if fault == "raise":
                raise OSError("planted crash")
            os.kill(os.getpid(), getattr(signal, fault))


FAULTY = f"{TINY_DATA} model=custom model._target_={__name__}.Faulty train.epochs=3"


@pytest.mark.parametrize("fork", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_jobs_in_several_processes_equal_their_solo_runs(command, two_processes, monkeypatch, fork):
    if not fork:
        monkeypatch.setattr(dividing, "can_fork", lambda: False)
    job = f"{MLP} model.dropout=0.2 train.epochs=2"
    status, output = command(f"{FUSED} {job} optimizer.lr=0.05,1e30 seed=0,1,2")
    assert (status, "Using 2 processes" in output) == (1, True), output
    assert [row["status"] for row in table()] == ["finished"] * 3 + ["diverged"] * 3
    run(f"{job} optimizer.lr=0.05 seed=2")
    assert distance(weights("sweep/2"), weights("run")) < 1e-5
    assert not [child for child in psutil.Process().children() if child.status() == psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_a_verdict_gives_each_job_a_process_and_finds_what_one_process_does(command, two_processes):
    arguments = f"verdict accelerator=cpu {MLP} train.epochs=1 precision=fp32,nvfp4 verdict.max_seeds=3"
    assert "Using 2 processes" in command(f"{arguments} output_dir=two")[1]
    assert "processes" not in command(f"{arguments} verdict.parallel=false output_dir=one")[1]
    assert Path("two/verdict.json").read_text() == Path("one/verdict.json").read_text()
    assert [summary(f"two/{job}")["engine"] for job in range(6)] == ["single"] * 6


@pytest.mark.parametrize(("fault", "error"), [("raise", "planted crash"), ("SIGKILL", "Its process was killed")])
def test_a_process_that_fails_takes_only_its_own_jobs_with_it(command, two_processes, fault, error):
    arguments = f"{FUSED} {FAULTY} launcher.max_jobs=2 seed=range(6)"
    Path("fault").write_text(fault)
    assert command(arguments)[0] == 1
    assert [row["status"] for row in table()] == [summary(f"sweep/{k}")["status"] for k in range(6)]
    failed = [row for row in table() if row["status"] != "finished"]
    assert (failed[0]["job"], len(failed) <= 2, error in failed[0]["error"]) == ("0", True, True)
    assert command(f"{SWEEP} {FAULTY} seed=range(6)")[0] == 0


def test_a_killed_process_is_started_again_if_it_may_be(command, two_processes):
    Path("fault").write_text("SIGKILL")
    status, output = command(f"{FUSED} {FAULTY} launcher.max_restarts=1 train.checkpoint_every=2 seed=range(4)")
    assert (status, "Starting it again" in output) == (0, True)
    assert "Resuming after" in Path("sweep/0/train.log").read_text()


@pytest.mark.slow
def test_a_signal_to_one_process_stops_the_sweep_which_resumes_bit_for_bit(command, two_processes):
    arguments = f"{FUSED} {FAULTY} launcher.stack=false seed=range(4)"
    Path("fault").write_text("SIGTERM")
    assert (command(arguments)[0], summary("sweep/0")["status"]) == (75, "interrupted")
    assert command(arguments)[0] == command(f"{arguments} output_dir=whole")[0] == 0
    assert "Resuming after" in Path("sweep/0/train.log").read_text()
    assert same_bits(weights("sweep/0"), weights("whole/0"))


@pytest.mark.slow
@pytest.mark.skipif(processes.cores() < 2, reason="needs two cores")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(number):
    sweep = f"-m launcher=fused accelerator=cpu {LENET} train.epochs=100000 seed=range(4) output_dir=sweep"
    process = start(sweep, cold=True, OMP_NUM_THREADS="2", MKL_NUM_THREADS="2")
    try:
        deadline = time.monotonic() + 120
        while not all(Path(f"sweep/{k}/train.log").exists() for k in range(4)):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        children = psutil.Process(process.pid).children()
        process.send_signal(number)
        process.communicate(timeout=60)  # which also waits for every process that shares its output
    finally:
        process.kill()
    assert len(children) >= 2
    if number == signal.SIGINT:
        assert (process.returncode, {row["status"] for row in table()}) == (75, {"interrupted"})
        assert all(any(Path(f"sweep/{k}/checkpoints").iterdir()) for k in range(4))
