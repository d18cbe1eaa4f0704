"""Joining the other ranks. Tensors on the host travel by gloo, and those on a device by its own library."""

import atexit
import os
import socket
import time

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from lockstep.core.world import World
from lockstep.launch.dist_env import DistEnv, cores, dist_env, meeting_point

_SECONDS_TO_SETTLE = 0.2


def join() -> World:
    """The ranks that a launcher started together with this process, or this process alone."""
    own = dist_env()
    env = os.environ
    if own and own.size > 1 and not dist.is_initialized():
        address, port = meeting_point()
        if "OMP_NUM_THREADS" not in env:
            torch.set_num_threads(int(env.get("SLURM_CPUS_PER_TASK", 0)) or max(1, cores() // own.local_size))
        if address in ("127.0.0.1", "localhost"):
            _stay_on_loopback()
        # torchrun keeps its store over a restart, with the addresses of the dead ranks in it.
        hosted = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        store = TCPStore(address, port, own.size, own.rank == 0 and not hosted, dist.default_pg_timeout)
        attempt = PrefixStore(f"attempt{env.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        _start(attempt, own.rank, own.size, only_gloo=torch.accelerator.is_available() and share_gpus(attempt, own))
    return World.current()


def ensure_group() -> None:
    """FSDP2 and DeepSpeed need a process group even for one process."""
    if not dist.is_initialized():
        _stay_on_loopback()
        _start(HashStore(), 0, 1)


def share_gpus(store: Store, own: DistEnv) -> bool:
    """Whether any two ranks would take the same GPU, which NCCL refuses. Under srun each may see only its own."""
    count = torch.cuda.device_count()
    crowded = 0 < count < own.local_size
    gpu = torch.cuda.get_device_properties(own.local_rank % count).uuid if crowded else own.rank
    store.set(f"gpu/{own.rank}", f"{socket.gethostname()} {gpu}")
    return len(set(store.multi_get([f"gpu/{rank}" for rank in range(own.size)]))) < own.size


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


def _stay_on_loopback() -> None:
    """gloo would otherwise listen wherever the host's name points."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name[:2] == "lo"))
