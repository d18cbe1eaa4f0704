"""Which GPU a rank takes and how it is set up, with torch's count of them replaced."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import HashStore

from lockstep.core.errors import UserError
from lockstep.experiments.builders.machine import build_device
from lockstep.launch.dist_env import DistEnv
from lockstep.launch.group import share_gpus
from tests.support import MLP, config

pytestmark = pytest.mark.usefixtures("without_pages")


@pytest.fixture
def device_of(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def build(gpus, overrides="", deterministic=False, **environment):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        os.environ.update({name: str(value) for name, value in environment.items()})
        return build_device(config(f"{MLP} accelerator=cuda {overrides}").accelerator, deterministic)

    yield build
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True


@pytest.mark.parametrize(("gpus", "expected"), [(1, 0), (2, 1), (4, 3)])
def test_the_last_of_four_tasks_under_srun(device_of, gpus, expected):
    task = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NUM_NODES": 1, "SLURM_PROCID": 3, "SLURM_LOCALID": 3}
    assert device_of(gpus, **task).index == expected


def test_ranks_start_at_the_index_and_must_then_fit(device_of):
    rank = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
    assert device_of(3, "accelerator.index=1", **rank).index == 2
    with pytest.raises(UserError, match="need a device each"):
        device_of(2, "accelerator.index=1", **rank)


@pytest.mark.parametrize(("other", "shared"), [("GPU-a", True), ("GPU-b", False)])
def test_ranks_that_each_see_one_gpu_find_out_whether_it_is_the_same(other, shared, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    store = HashStore()
    store.set("gpu/1", "not there yet")
    for rank, uuid in enumerate(["GPU-a", other]):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, uuid=uuid: SimpleNamespace(uuid=uuid))
        found = share_gpus(store, DistEnv(rank, 2, rank, 2))
    assert found == shared


def test_tf32_and_determinism_last_for_one_job(device_of):
    def flags():
        backends = torch.backends
        return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, torch.are_deterministic_algorithms_enabled()

    device_of(1, "accelerator.tf32=true", deterministic=True)
    first = flags()
    device_of(1)
    assert (first, flags()) == ((True,) * 3, (False,) * 3)


@pytest.mark.parametrize(("keys", "gpus"), [("accelerator=cuda", 2), ("accelerator=cuda launcher.gpus=4", 4), ("", 0)])
def test_slurm_is_asked_for_the_gpus_that_the_ranks_need(command, keys, gpus):
    status, script = command(f"train {MLP} launcher=slurm launcher.nproc=2 launcher.dry_run=true {keys}")
    asked = [line for line in script.splitlines() if "--gpus" in line]
    assert (status, asked) == (0, [f"#SBATCH --gpus-per-node={gpus}"] if gpus else [])
