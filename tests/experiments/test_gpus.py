"""Which GPU a rank takes and how it is set up, with torch's count of them replaced."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed import HashStore

from lockstep import Ensemble
from lockstep.core.errors import UserError
from lockstep.engines.memory import free_bytes
from lockstep.experiments.builders.machine import build_device
from lockstep.launch.dist_env import DistEnv
from lockstep.launch.group import route_around_hidden_gpus, share_gpus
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


@pytest.mark.parametrize(
    ("gpus", "visible", "is_hidden"), [(1, ["0", "0"], True), (1, ["0", "1"], False), (2, ["0,1", "0,1"], False)]
)
def test_nccl_goes_through_the_network_only_if_a_cgroup_hides_the_other_gpus(gpus, visible, is_hidden, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    store = HashStore()
    store.set("visible/1", "not there yet")
    for rank, name in enumerate(visible):
        monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": name})
        route_around_hidden_gpus(store, DistEnv(rank, 2, rank, 2))
    assert [name in os.environ for name in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")] == [is_hidden] * 2


def test_what_an_earlier_stack_has_left_in_the_cache_counts_as_free(monkeypatch):
    cached = [70]
    monkeypatch.setattr(torch.cuda, "empty_cache", cached.clear)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80 - sum(cached), 80))
    assert free_bytes(torch.device("cuda", 0)) == 80


class RoundsLikeTf32(nn.Linear):
    """cuDNN may choose TF32 for a stack's grouped convolution, and not for the plain one."""

    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        is_rounded = torch.backends.cudnn.allow_tf32 and torch._C._functorch.is_functorch_wrapped_tensor(self.weight)
        return super().forward(x) * (1.01 if is_rounded else 1)


def test_tf32_makes_no_members_take_turns_and_stays_on_for_their_training(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    ensemble = Ensemble(
        RoundsLikeTf32, lambda model, x: model(x).mean(), lambda model, _: torch.optim.SGD(model.parameters()), range(8)
    )
    ensemble.step(torch.randn(8, 4))
    assert (ensemble.in_turn, torch.backends.cudnn.allow_tf32) == (None, True)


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
