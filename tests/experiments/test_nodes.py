"""Several nodes, started as the manual says, and what may differ between them."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed import HashStore

from lockstep.core.errors import UserError
from lockstep.experiments.builders import build
from lockstep.experiments.running import ranks
from lockstep.experiments.running.agreement import check_same_code
from lockstep.launch.dist_env import DistEnv
from lockstep.launch.group import fresh_store
from lockstep.runs.checkpoints import load_checkpoint
from tests.nodes import two_nodes
from tests.ranks import on_each
from tests.support import MLP, config, custom, distance, rows, run, summary, weights

slow = pytest.mark.slow
TRAINING = (
    f"{custom('OnOneRank')} optimizer=sgd optimizer.lr=0.05 optimizer.momentum=0.9 train.batch_size=9 train.epochs=6 "
    "train.checkpoint_every=5 train.log_every=1"
)
TORCHRUN = "torchrun --nnodes 2 --node-rank {} --master-addr node0 --nproc-per-node 1 -m experiments.train"
DEEPSPEED = "deepspeed --hostfile hostfile --no_ssh --node_rank {} --master_addr node0 --module experiments.train"


@pytest.fixture
def nodes():
    Path("hostfile").write_text("node0 slots=1\nnode1 slots=1\n")
    with two_nodes() as both:
        yield both


def start(nodes, launcher, arguments, **environment):
    for node in nodes:
        node.start(f"{launcher.format(node.number)} {arguments}", **environment)


def start_until_frozen(nodes, launcher, arguments, rank):
    """That rank stops in the eleventh step that it takes."""
    Path("struck").unlink(missing_ok=True)
    start(nodes, launcher, arguments, FAULT=str(int(signal.SIGSTOP)), FAULTY_RANK=str(rank))
    deadline = time.monotonic() + 240
    while not Path("struck").exists():
        assert time.monotonic() < deadline, [node.output for node in nodes]
        assert [node.process.poll() for node in nodes] == [None, None], [node.output for node in nodes]
        time.sleep(0.1)


@slow
def test_a_run_that_loses_each_node_in_turn_resumes_to_the_update_of_one_process(nodes):
    first, second = nodes
    arguments = f"{TRAINING} output_dir=run"

    start_until_frozen(nodes, TORCHRUN, arguments, rank=1)
    second.run("ip address flush dev cable")  # so that not even the end of its connections gets through
    second.power_off()
    assert first.process.wait(90) == 1
    assert "Node node1 has not answered for 30 seconds" in first.output
    assert load_checkpoint(Path("run")).step == 10

    second.run("ip address add 192.0.2.2/24 dev cable")
    start_until_frozen(nodes, DEEPSPEED, f"{arguments} engine=deepspeed engine.zero_stage=3", rank=0)
    first.power_off()
    assert second.process.wait(90) == 1
    assert "Another rank has ended, or its node is lost" in second.output
    assert (summary("run")["engine"], load_checkpoint(Path("run")).step) == ("zero3", 20)

    start(nodes, TORCHRUN, f"{arguments} engine=fsdp")
    assert [node.process.wait(240) for node in nodes] == [0, 0], first.output
    assert "Resuming after step 20" in first.output
    assert "step" not in second.output
    assert (summary("run")["status"], summary("run")["world_size"]) == ("finished", 2)
    assert [row["step"] for row in rows("run")] == list(range(1, 31))

    def update(folder):
        return {name: weight - weights("untrained")[name] for name, weight in weights(folder).items()}

    run(f"{TRAINING} train.max_steps=0", "untrained")
    run(TRAINING, "alone")
    assert distance(update("run"), update("alone")) < 1e-5


@slow
def test_a_folder_on_each_nodes_own_disk_is_refused_before_anything_is_written(nodes):
    start(nodes, TORCHRUN, f"{MLP} engine=fsdp output_dir=local/run")
    for node in nodes:
        assert node.process.wait(240) == 1
        assert "Rank 1 does not see the folder local/run" in node.output
        assert not any(Path(f"{node.name}.disk").iterdir())


def from_a_file(path, noisy=False):
    values = np.loadtxt(path, dtype=np.float32) + noisy * np.random.default_rng().random(20, np.float32)
    return [(torch.tensor([value]), number % 2) for number, value in enumerate(values)]


def refusal(world, overrides):
    """Each rank works in a folder of its own, as it would on its node's disk."""
    os.chdir(f"disk{world.rank}")
    try:
        check_same_code(config(overrides), world)
        build([config(overrides)], world)
    except UserError as error:
        return str(error)
    return None


OWN_DATA = f"model=mlp data=custom data._target_={__name__}.from_a_file +data.path=values.txt"


@slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (OWN_DATA, "The ranks read different data"),
        (f"{OWN_DATA} ensemble.size=2", "The ranks read different data"),
        (f"{OWN_DATA} +data.noisy=true", None),
        (f"{MLP} model.init_from=values.txt", "different versions of the weights of values.txt"),
        (f"{MLP} loss._target_=loss loss.file=own.py", "different versions of own.py"),
        (MLP, None),
    ],
)
def test_ranks_whose_copies_of_a_file_differ_are_refused(overrides, message):
    for rank in range(2):
        Path(f"disk{rank}").mkdir()
        np.savetxt(f"disk{rank}/values.txt", np.arange(20) + rank / 2)
        Path(f"disk{rank}/own.py").write_text(f"def loss(outputs, targets):\n    return outputs.mean() * {rank}\n")
    for found in on_each(2, refusal, overrides):
        assert message in found if message else found is None


def test_ranks_that_start_again_meet_in_a_new_part_of_torchruns_store():
    store = HashStore()

    def meet(rank, delay):
        time.sleep(delay)
        return fresh_store(store, DistEnv(rank, 2, 0, 1)).add("met", 1)

    with ThreadPoolExecutor() as pool:
        for delays in ((0, 0.05), (0.05, 0)):
            assert sorted(pool.map(meet, range(2), delays)) == [1, 2]


def test_the_other_ranks_exit_as_the_first_has(monkeypatch):
    sent = []

    def fail():
        sys.exit(75)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(ranks, "_let_the_first_speak", lambda: None)
    monkeypatch.setattr(ranks, "logging", mock.Mock())
    monkeypatch.setattr("lockstep.launch.group.join", lambda: mock.Mock(gather=lambda own: sent.append(own) or sent))
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(SystemExit, match="75"):
            ranks.under_any_launcher(fail)
    assert sent == [75, None]
