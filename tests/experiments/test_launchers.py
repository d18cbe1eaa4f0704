"""The real torchrun and deepspeed, as a user starts them."""

import json
import os
import random
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from lockstep.core.errors import UserError
from lockstep.experiments.config.zero_settings import zero_settings
from lockstep.launch.ranks import free_port
from lockstep.runs.folder import RunFolder
from tests.ranks import LOOPBACK, lead
from tests.support import MLP, ROOT, VIT, cli, config, custom, rows, run, same_bits, start, summary, weights
from tests.warm import fork_of, warm_python

slow = pytest.mark.slow
SHORT = "train.epochs=4 train.log_every=1 train.checkpoint_every=5"
FAULTY = f"{custom('OnOneRank')} {SHORT}"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK]


def left_behind():
    """Processes that still work in this test's folder, given a moment to end."""
    for _ in range(50):
        found = [p for p in psutil.process_iter(["cwd", "cmdline"]) if p.info["cwd"] == str(Path.cwd())]
        found = [p.info["cmdline"] for p in found if any("experiments." in word for word in p.info["cmdline"] or ())]
        if not found:
            break
        time.sleep(0.1)
    return found


def own_launcher(command, arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", **environment}
    words = [warm_python(), *command, *arguments.split()]
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


@slow
@pytest.mark.parametrize(("tool", "engine"), [("torchrun", "ddp"), ("deepspeed", "zero2")])
def test_a_launcher_gives_one_folder_and_one_log(tool, engine):
    recipe = f"experiment=cifar_fp8_vit {VIT} train.epochs=1 train.log_every=1"
    result = cli(f"{recipe} launcher={tool} launcher.nproc=2", cold=tool == "torchrun")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    (folder,) = Path("outputs").iterdir()
    assert (summary(folder)["world_size"], summary(folder)["engine"]) == (2, engine)
    assert [row["step"] for row in rows(folder)] == [1, 2, 3, 4, 5]
    assert result.stdout.count("Training to step") == (folder / "train.log").read_text().count("Training to step") == 1
    assert result.stdout.count("data       synthetic") == 1
    if tool == "deepspeed":
        assert json.loads((folder / "deepspeed.json").read_text())["zero_optimization"]["stage"] == 2
    assert left_behind() == []


@slow
def test_ones_own_torchrun_with_a_late_rank_and_a_sweep():
    Path("late.py").write_text(
        "import os, runpy, time\ntime.sleep(3 * int(os.environ['RANK']))\n"
        "runpy.run_module('experiments.train', run_name='__main__', alter_sys=True)"
    )
    result = own_launcher([*TORCHRUN, "late.py"], f"-m {MLP} {SHORT} seed=0,1,2")
    assert result.returncode == 0, result.stderr
    (folder,) = Path("outputs").iterdir()
    for job in "012":
        assert summary(folder / job)["world_size"] == 2
        assert [row["step"] for row in rows(folder / job)] == list(range(1, 21))


@slow
def test_ones_own_deepspeed_whose_local_rank_argument_hydra_would_refuse():
    command = ["-m", "deepspeed.launcher.runner", "--num_gpus=2", f"--master_port={free_port()}"]
    command += ["--master_addr=127.0.0.1", "--module", "experiments.train"]
    result = own_launcher(command, f"{MLP} engine=deepspeed engine.zero_stage=3 output_dir=run")
    assert result.returncode == 0, result.stderr
    assert (summary("run")["engine"], summary("run")["world_size"]) == ("zero3", 2)


@slow
def test_ones_own_torchrun_restarts_a_killed_rank():
    command = [*TORCHRUN, "--max-restarts=1", "-m", "experiments.train"]
    result = own_launcher(command, f"{FAULTY} output_dir=run", FAULT="9")
    assert result.returncode == 0, result.stderr
    assert "Resuming after step" in Path("run/train.log").read_text()


@slow
def test_two_sweeps_at_once():
    sweeps = [start(f"-m launcher=torchrun {MLP} train.epochs=1 seed=0 output_dir={name}") for name in "ab"]
    assert [(sweep.communicate(timeout=500)[1], sweep.returncode) for sweep in sweeps] == [("", 0)] * 2
    assert same_bits(weights("a/0"), weights("b/0"))


@slow
def test_a_ranks_error_is_shown_alone_and_stops_no_other_job():
    result = cli(f"-m launcher=torchrun {FAULTY} seed=0,1 output_dir=sweep", FAULT="error")
    assert result.returncode == 1
    assert "job 0 (seed=0) failed: Rank 1 failed. OSError: planted crash" in result.stdout
    assert 'raise OSError("planted crash")' in Path("sweep/0/train.log").read_text()
    assert "gloo" not in result.stdout + result.stderr
    assert [summary(f"sweep/{job}")["status"] for job in "01"] == ["failed", "finished"]
    assert left_behind() == []


@slow
def test_a_mistake_that_only_the_ranks_can_find_exits_2():
    result = cli(f"launcher=torchrun {custom('WrongClasses')} output_dir=run")
    assert (result.returncode, len(result.stderr.splitlines()), "Traceback" in result.stdout) == (2, 1, False)
    assert result.stderr.startswith("Error: The model gives [2, 7]")
    assert not Path("run").exists()


@slow
def test_max_restarts_recovers_from_a_killed_rank():
    result = cli(f"launcher=torchrun launcher.max_restarts=1 {FAULTY} output_dir=run", FAULT="9")
    assert result.returncode == 0, result.stderr
    assert "Rank 1 failed. It was killed" in result.stdout
    lead(2, run, FAULTY, "whole")
    assert same_bits(weights("run"), weights("whole"))


@slow
def test_a_signal_to_one_rank_makes_all_save_the_same_step():
    assert cli(f"launcher=torchrun {FAULTY} output_dir=run", FAULT=str(int(signal.SIGUSR1))).returncode == 75
    assert (summary("run")["status"], summary("run")["steps"]) == ("interrupted", 11)
    for folder in ("run", "whole"):
        lead(2, run, FAULTY, folder)
    assert same_bits(weights("run"), weights("whole"))


@slow
@pytest.mark.parametrize(("tool", "number", "status"), [("deepspeed", signal.SIGINT, 75), ("torchrun", 9, -9)])
def test_ctrl_c_saves_and_a_kill_leaves_no_rank_behind(tool, number, status):
    process = start(f"launcher={tool} {MLP} train.epochs=100000 output_dir=run", cold=number == signal.SIGKILL)
    wait_for(Path("run/metrics.jsonl").exists, process)
    process.send_signal(number)
    process.communicate(timeout=120)
    assert (process.returncode, left_behind()) == (status, [])
    assert status != 75 or Path(f"run/checkpoints/step-{summary('run')['steps']:09d}.safetensors").exists()


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_kills_at_random_moments_lose_nothing(ranks):
    """KILLS=20 makes a long test of it. Every other kill comes while a checkpoint is being written."""
    kills, chance = int(os.environ.get("KILLS", 2)), random.Random(ranks)
    noisy = "precision=fp8 model.dropout=0.1 data.crop=1 data.flip=true data.mixup=0.2 train.ema=0.9 schedule=cosine"
    recipe = f"{VIT} model.depth=1 {noisy} train.epochs={4 * kills} train.checkpoint_every=2 train.log_every=5"
    for kill in range(kills):
        process = start(f"{recipe} output_dir=run {'launcher=torchrun' * (ranks > 1)}")
        due = Path(f"run/checkpoints/step-{20 * kill + 2 * chance.randint(1, 4):09d}.safetensors")
        wait_for(lambda due=due: any(path >= due for path in Path().glob("run/checkpoints/*.safetensors")), process)
        family = [fork_of(process)]
        for member in family:
            family += map(fork_of, member.children())
        deadline = time.monotonic() + (0.2 if kill % 2 else chance.uniform(0, 0.05))
        while time.monotonic() < deadline and not (kill % 2 and any(Path("run/checkpoints").glob("*.partial"))):
            pass
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.communicate()
        assert RunFolder(Path("run")).summary()["status"] == "running"
    for folder in ("run", "whole"):
        lead(ranks, run, recipe, folder)
    assert same_bits(*(load_file(f"{name}/checkpoints/step-{20 * kills:09d}.safetensors") for name in ("run", "whole")))
    assert rows("run") == rows("whole")


@pytest.mark.slow
def test_a_users_deepspeed_json_is_merged():
    own = {"train_batch_size": "auto", "fp16": {"enabled": False}, "zero_optimization": {"reduce_bucket_size": 500}}
    Path("own.json").write_text(json.dumps(own))
    lead(2, run, f"{MLP} train.max_steps=2 engine=deepspeed engine.config=own.json")
    used = json.loads(Path("run/deepspeed.json").read_text())
    assert (used["zero_optimization"]["reduce_bucket_size"], used["train_batch_size"]) == (500, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"gradient_clipping": 1.0}', "set train.clip_norm"),
        ('{"fp16": {"enabled": true}}', "set precision"),
        ('{"optimizer": {"type": "Lamb"}}', "set optimizer"),
        ('{"train_batch_size": 32}', "set train.batch_size"),
        ('{"zero_optimization": {"stage": 3}}', "set engine.zero_stage"),
        ('{"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}', "cannot follow"),
        ('{"steps_per_print": ', "Cannot read"),
        ("[]", "one JSON object"),
    ],
)
def test_a_conflict_in_it_is_refused(text, message):
    Path("own.json").write_text(text)
    with pytest.raises(UserError, match=message):
        zero_settings(config(f"{MLP} engine=deepspeed engine.config=own.json"), 2)
