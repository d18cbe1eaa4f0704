"""When and how a step is compiled. One model is compiled in regions, so that a block which repeats is compiled once."""

import logging
import os
import shutil
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError
from lockstep.core.torch_private import has_kernels_for_this_cpu
from lockstep.core.trees import leaves
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.half import ScopedForward
from lockstep.precision.interception import as_when_recomputed
from lockstep.precision.matmuls import PUBLIC_MATMUL, is_blockwise
from lockstep.precision.policy import Precision
from lockstep.precision.wrapper import PrecisionWrapper

log = logging.getLogger(__name__)

# Where compiling wins back its own cost on a CPU.
_MEMBER_STEPS = 1_000_000  # of a stack
_INPUT_VALUES = 100_000_000  # fed to quantised models
_GPU_STEPS = 2000
_REPLAY_STEPS = 300  # and where recording a step does

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_WORTH_SPLITTING = 1 / 2  # the share of a model's parameter tensors that must lie in the repeats of a block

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


def should_replay(choice: bool | Literal["auto"], device: torch.device, steps: int | None) -> bool:
    """Whether a stack that is not compiled records a step, and replays it. That changes no result."""
    return choice == "auto" and device.type == "cpu" and (steps or 0) >= _REPLAY_STEPS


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


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile` for fixed shapes, with further `options` of Inductor's."""
    # Without these it drops a cast to 16 bits and back, and draws other dropout masks than eager mode.
    options |= {"emulate_precision_casts": True, "fallback_random": True}
    if has_kernels_for_this_cpu():
        options["cpp.vec_isa_ok"] = True  # which it would find out by building test programs for ten seconds
    return torch.compile(function, dynamic=False, options=options)


def compile_full_batches(network: PrecisionWrapper, size: int, units: Sequence[nn.Module] | None = None) -> None:
    """Compile the training passes of `size` samples. Others run eagerly, which costs less than compiling for them.

    Each region of the model is compiled on its own, and those that are alike share one graph. With a sharding
    library's `units` the regions are the innermost of those, so that the hooks which gather weights stay outside.

    Call it before an engine takes stock of the modules, which would take a new `forward` for their own doing.
    """
    regions = _regions(network, units)
    torch.compiler.reset()  # a sweep's earlier jobs would count towards the limit on recompilations
    # Regions share their code, and each may need it compiled anew in each phase.
    graphs = 2 * len(regions) * len(network.context.clock.first_steps)
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, graphs)
    options = _options(network.device, is_divided=units is not None)
    whole_pass = network.forward
    usual = False

    def noting(inputs: Inputs, operands: QuantizerInputs) -> Tensor:
        nonlocal usual
        usual = network.training and leaves(inputs)[0].shape[0] == size and operands.probe.shape[-1] <= 1
        return whole_pass(inputs, operands)

    def when_usual(eager: Callable[..., Any]) -> Callable[..., Any]:
        fast = compiled(eager, **options)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not usual:
                return eager(*args, **kwargs)
            with as_when_recomputed():
                return fast(*args, **kwargs)

        return forward

    network.forward = noting  # type: ignore[method-assign]
    for region in regions:
        scoped = getattr(region.forward, "__self__", None)
        # A recomputed block opens the 16-bit scope itself, and must then run the same graph as it did the first time.
        owner = scoped if isinstance(scoped, ScopedForward) and region is not network.model else region
        owner.forward = when_usual(owner.forward)


def _options(device: torch.device, is_divided: bool) -> dict[str, Any]:
    """Inductor's, for a region. A model whose weights are divided has no memory to spend on speed."""
    from lockstep.engines.keep_activations import KeepCostlyActivations, KeepMatmuls

    options: dict[str, Any] = {"joint_custom_post_pass": KeepMatmuls()} if is_divided else {}
    if device.type == "cuda":
        # It stores the result of more operations than this, in fp32, and counts every rounding to 16 bits among them.
        options["realize_opcount_threshold"] = 100
    if device.type == "cpu" and not is_divided:
        # Reordering parts a layer's matmuls, and each gap between two is another C++ file to build.
        options |= {"reorder_for_peak_memory": False, "joint_custom_post_pass": KeepCostlyActivations()}
    return options


def _regions(network: PrecisionWrapper, units: Sequence[nn.Module] | None) -> list[nn.Module]:
    if units is not None:
        return [unit for unit in units if sum(module in units for module in unit.modules()) == 1]
    if network.counts_calls:  # which would tell a layer's graph from that of its like, and from its own recomputation
        return [network.model]
    return split_at_repeats(network.model, [layer.module for layer in network.layers.values()])


def split_at_repeats(model: nn.Module, quantized: Collection[nn.Module] = ()) -> list[nn.Module]:
    """The repeated blocks, and the largest modules beside them. A model that repeats little stays whole.

    Nothing fuses across regions. A lone layer has nothing to fuse with, and is left out unless it is `quantized`.
    """
    families = list(_families(model))
    spared = sum(_tensors(block) for family in families for block in family[1:])
    if not families or spared < _WORTH_SPLITTING * _tensors(model):
        return [model]
    blocks = {block for family in families for block in family}

    def regions(module: nn.Module) -> Iterator[nn.Module]:
        inside = list(module.modules())
        is_callable = type(module).forward is not nn.Module.forward
        if module in blocks:
            yield module
        elif not (is_callable and blocks.isdisjoint(inside)):
            for child in module.children():
                yield from regions(child)
        elif sum(bool(each._parameters) for each in inside) > 1 or any(each in quantized for each in inside):
            yield module

    return list(dict.fromkeys(regions(model)))


def _families(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost blocks that stand in one list, and are alike in their classes and their parameters."""
    alike: dict[Hashable, list[nn.Module]] = defaultdict(list)
    for child in module.children():
        alike[_build(child)].append(child)
    for family in alike.values():
        if isinstance(module, _LISTS) and len(family) > 1 and _is_block(family[0]):
            yield family
        else:
            for child in family:
                yield from _families(child)


def _build(module: nn.Module) -> Hashable:
    parameters = tuple((name, weight.shape, weight.requires_grad) for name, weight in module.named_parameters())
    return type(module).__name__, parameters


def _is_block(module: nn.Module) -> bool:
    """A module that can be called, with more than one layer that has parameters."""
    is_callable = type(module).forward is not nn.Module.forward
    return is_callable and sum(bool(each._parameters) for each in module.modules()) > 1


def _tensors(module: nn.Module) -> int:
    return len(list(module.parameters()))
