"""When and how a step is compiled."""

import logging
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError
from lockstep.core.trees import leaves
from lockstep.precision.matmuls import PUBLIC_MATMUL, is_blockwise
from lockstep.precision.network import Network
from lockstep.precision.policy import Precision
from lockstep.precision.tape import Operands

log = logging.getLogger(__name__)

# Where compiling wins back its own cost on a CPU.
_MEMBER_STEPS = 1_000_000  # of a stack
_INPUT_VALUES = 100_000_000  # fed to quantised models
_GPU_STEPS = 2000

# torch 2.9 drops a cast to 16 bits and back whatever its options say. 2.14 is the oldest seen to keep it.
KEEPS_CASTS = torch.__version__ >= "2.14"


def should_compile(
    choice: bool | Literal["auto"],
    precision: Precision,
    members: int,
    *,
    device: torch.device,
    steps: int,
    batch_values: int,
) -> bool:
    """Decided from the sizes alone, never from a timing, so that a resumed run computes as it did before."""
    if choice != "auto":
        wanted = choice
    elif precision.vendor or device.type not in ("cpu", "cuda"):
        wanted = False
    elif device.type == "cuda":
        wanted = steps >= _GPU_STEPS
    else:
        long_stack = members > 1 and members * steps >= _MEMBER_STEPS
        wanted = long_stack or (bool(precision.recipe) and members * steps * batch_values >= _INPUT_VALUES)
    if wanted and (missing := missing_tool(precision)):
        if choice != "auto":
            raise UserError(f"train.compile=true needs {missing}. Install that, or set train.compile=false.")
        log.warning(f"Running eagerly: compiling would be faster, but needs {missing}.")
        return False
    return wanted


def missing_tool(precision: Precision) -> str | None:
    if precision.half and precision.half.emulated and not KEEPS_CASTS:
        return "torch 2.14, whose compiler keeps the rounding of emulated 16 bits"
    if not (PUBLIC_MATMUL or precision.emulated) and any(map(is_blockwise, precision.matmuls)):
        return "torch 2.14, whose compiler keeps the layout that blockwise matmuls need"
    return missing_build_tool()


def missing_build_tool() -> str | None:
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if not shutil.which(compiler):
        return f"a C++ compiler ({compiler} was not found)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers (python3-dev)"
    return None


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for fixed shapes.

    Without these options Inductor drops a cast to 16 bits and back, and draws other dropout masks than eager mode.
    """
    return torch.compile(function, dynamic=False, options={"emulate_precision_casts": True, "fallback_random": True})


def compile_full_batches(network: Network, size: int) -> None:
    """Compile the training passes of `size` samples. Others run eagerly, which costs less than compiling for them."""
    torch.compiler.reset()  # a sweep's earlier jobs would count towards the limit on recompilations
    eager = network.forward
    fast = compiled(eager)

    def forward(inputs: Inputs, operands: Operands) -> Tensor:
        return (fast if _is_usual(network, inputs, operands, size) else eager)(inputs, operands)

    network.forward = forward  # type: ignore[method-assign]


def compile_blocks(network: Network, units: Sequence[nn.Module], size: int) -> None:
    """Likewise, but only within the innermost `units`, so that the hooks which gather their weights stay outside."""
    torch.compiler.reset()
    blocks = [unit for unit in units if sum(module in units for module in unit.modules()) == 1]
    # Blocks share their code, and each may need it compiled anew.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 2 * len(blocks))
    usual = False

    def note(_network: nn.Module, arguments: tuple[Inputs, Operands]) -> None:
        nonlocal usual
        usual = _is_usual(network, *arguments, size)

    def when_usual(eager: Callable[..., Any]) -> Callable[..., Any]:
        fast = compiled(eager)
        return lambda *args, **kwargs: (fast if usual else eager)(*args, **kwargs)

    network.register_forward_pre_hook(note)
    for block in blocks:
        block.forward = when_usual(block.forward)


def _is_usual(network: Network, inputs: Inputs, operands: Operands, size: int) -> bool:
    return network.training and leaves(inputs)[0].shape[0] == size and operands.probe.shape[-1] <= 1
