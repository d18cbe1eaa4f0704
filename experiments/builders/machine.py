"""The `accelerator` and `engine` groups: the device, its process-wide settings, and a sharding library."""

import os

import torch

from lockstep.core.errors import UserError
from lockstep.core.world import World
from lockstep.engines.memory import keep_freed_memory
from lockstep.engines.sharded.engine import Sharding
from lockstep.experiments.config.zero_settings import zero_settings
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import AnyAccelerator, Cuda, Npu
from lockstep.launch.dist_env import dist_env
from lockstep.launch.group import ensure_group
from lockstep.vendors import npu


def build_device(accelerator: AnyAccelerator, deterministic: bool = False) -> torch.device:
    """Where this process computes. That is the CPU if a worker under `accelerator.python` has the device."""
    in_worker = getattr(accelerator, "python", None)
    if accelerator.name == "cpu" or in_worker or (accelerator.name == "auto" and not torch.cuda.is_available()):
        keep_freed_memory()
        return torch.device("cpu")
    if accelerator.name == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("accelerator=mps needs macOS on Apple silicon. Use accelerator=cpu.")
        return torch.device("mps")
    if isinstance(accelerator, Npu):
        return npu.select_npu(_index("npu", accelerator.index, npu.npu_count()))
    index = _index("cuda", accelerator.index if isinstance(accelerator, Cuda) else 0, torch.cuda.device_count())
    torch.cuda.set_device(index)
    tf32 = isinstance(accelerator, Cuda) and accelerator.tf32
    torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False  # emulation counts on sums in fp32
    _choose_algorithms(deterministic)
    return torch.device("cuda", index)


def _choose_algorithms(deterministic: bool) -> None:
    """Choose between speed and repeatable bits, for attention, atomic additions, cuDNN and the compiler."""
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(deterministic)


def _index(kind: str, first: int, count: int) -> int:
    """This rank's device, of `count`. Ranks that outnumber the GPUs may each see only their own, or else share them."""
    own = dist_env()
    if first >= count:
        fix = "Lower accelerator.index" if count else "Check the driver and torch's build, or use accelerator=cpu"
        raise UserError(
            f"accelerator={kind} asks for device {first}, and torch sees {count} {kind.upper()} devices. {fix}."
        )
    if own and kind == "cuda" and not first:
        return own.local_rank % count
    if own and first + own.local_size > count:
        raise UserError(
            f"{own.local_size} ranks on this node need a device each, and torch sees {count - first}. "
            "Lower launcher.nproc or accelerator.index, or use accelerator=cpu."
        )
    return first + (own.local_rank if own else 0)


def build_sharding(config: Config, world: World) -> Sharding | None:
    """The library that divides the model among the ranks, if one does. A vendor's worker brings its own."""
    settings = zero_settings(config, world.size)
    if config.worker or not (settings or config.engine.name == "fsdp"):
        return None
    ensure_group()
    return Sharding(settings) if settings else Sharding(None, config.engine.reduce_micro_batches)
