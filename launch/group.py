"""Joining the other ranks. Tensors on the host travel by gloo, and those on a device by its own library."""

import atexit
import logging
import os
import socket
import time

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from lockstep.core.errors import RankFailed
from lockstep.core.world import World
from lockstep.launch.dist_env import DistEnv, cores, dist_env, meeting_point
from lockstep.launch.nodes import connect_nodes, gather, stay_on_loopback

log = logging.getLogger("lockstep.launch")

_SECONDS_TO_SETTLE = 0.2
_SECONDS_TO_POLL = 0.02


def join() -> World:
    """The ranks that a launcher started together with this process, or this process alone."""
    own = dist_env()
    env = os.environ
    if own and own.size > 1 and not dist.is_initialized():
        address, port = meeting_point()
        if "OMP_NUM_THREADS" not in env:
            torch.set_num_threads(int(env.get("SLURM_CPUS_PER_TASK", 0)) or max(1, cores() // own.local_size))
        hosted = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        store = TCPStore(address, port, own.size, own.rank == 0 and not hosted, dist.default_pg_timeout)
        attempt = fresh_store(store, own) if hosted else store
        connect_nodes(attempt, own, address)
        only_gloo = torch.accelerator.is_available() and share_gpus(attempt, own)
        if torch.accelerator.is_available() and not only_gloo:
            route_around_hidden_gpus(attempt, own)
        _start(attempt, own.rank, own.size, only_gloo)
    return World.current()


def fresh_store(store: Store, own: DistEnv) -> Store:
    """torchrun keeps its store over a restart, with the addresses of the dead ranks in it, so each attempt gets a part.

    The nodes count their restarts differently. So rank 0 numbers the attempt, and keeps ticking until all have come.
    A rank that has seen a tick knows that the number is not a dead rank's.
    """
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()

    def pause() -> None:
        if time.monotonic() > deadline:
            raise RankFailed("Some ranks have not arrived. See the output of their nodes.")
        time.sleep(_SECONDS_TO_POLL)

    if own.rank:
        ticks = store.add("ticks", 0)
        while store.add("ticks", 0) == ticks:
            pause()
    attempt = PrefixStore(f"attempt{store.add('attempts', int(own.rank == 0))}", store)
    attempt.add("arrived", 1)
    while own.rank == 0 and attempt.add("arrived", 0) < own.size:
        store.add("ticks", 1)
        pause()
    return attempt


def ensure_group() -> None:
    """FSDP2 and DeepSpeed need a process group even for one process."""
    if not dist.is_initialized():
        stay_on_loopback()
        _start(HashStore(), 0, 1)


def share_gpus(store: Store, own: DistEnv) -> bool:
    """Whether any two ranks would take the same GPU, which NCCL refuses. Under srun each may see only its own."""
    count = torch.cuda.device_count()
    crowded = 0 < count < own.local_size
    gpu = torch.cuda.get_device_properties(own.local_rank % count).uuid if crowded else own.rank
    return len(set(gather(store, own, "gpu", f"{socket.gethostname()} {gpu}"))) < own.size


def route_around_hidden_gpus(store: Store, own: DistEnv) -> None:
    """For ranks with a GPU each. Under `srun --gpus-per-task=1`, a cgroup may hide the other GPUs of the node.

    NCCL then fails to open them (NVIDIA/nccl issue 1066), unless it goes through the network. It shows in ranks of one
    node that each see a single GPU, under the same name.
    """
    name = os.environ.get("CUDA_VISIBLE_DEVICES") if torch.cuda.device_count() == 1 else f"several for {own.rank}"
    if len(set(gather(store, own, "visible", f"{socket.gethostname()} {name}"))) < own.size:
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_SHM_DISABLE", "1")
        log.warning("The ranks cannot see each other's GPUs, which is slow. Ask SLURM for --gpus-per-node instead.")


def _start(store: Store, rank: int, size: int, only_gloo: bool = False) -> None:
    backend = "gloo"
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device and device.type != "mps" and not only_gloo:  # nccl or hccl, which starts when it is first used
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_leave)


def _leave() -> None:
    """gloo's threads can outlive their group, and need the GIL to free the tensors of its last exchange.

    Python ends a thread that asks for the GIL during shutdown, which aborts the process. So they get it first.
    """
    if dist.is_initialized():
        dist.destroy_process_group()
    time.sleep(_SECONDS_TO_SETTLE)
