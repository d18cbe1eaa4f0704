"""Private calls into torch. Each says which public way gives the same result, if there is one."""

import gc
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch._functorch.config
from torch import Tensor, _compile
from torch.autograd.graph import _engine_run_backward
from torch.nn.modules import batchnorm
from torch.utils import _python_dispatch, _pytree

from lockstep.core.autocast import autocast_dtype
from lockstep.core.pieces import is_dtensor

# These have no public name.
BatchNormBase = batchnorm._BatchNorm
NormBase = batchnorm._NormBase  # of InstanceNorm too
OpOverload = torch._ops.OpOverload
TorchDispatchMode = _python_dispatch.TorchDispatchMode
pytree = _pytree

grouped_mm = torch._grouped_mm  # which `F.grouped_mm` calls
scaled_grouped_mm = torch._scaled_grouped_mm  # torch 2.9 has no public name for it
never_compiled = _compile._disable_dynamo  # `torch.compiler.disable`, which imports the compiler only when called
push_mode = torch._C._push_on_torch_function_stack
without_torch_functions = torch._C.DisableTorchFunction  # a context in which no function mode acts; no public way

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Mode = TypeVar("_Mode")
_LATE = torch.tensor(1e30)  # a step count at which Adam's kernel corrects no bias
_SMALL = 2**14  # values, up to which torch's norm keeps fp32's digits on a CPU
_replaced: set[str] = set()  # the operations whose kernels are ours at the moment
_paused_gc = ExitStack()  # starts the collector again, if it ran before a compilation


def backward(loss: Tensor) -> None:
    """`loss.backward()`, without the checks that are a tenth of a small model's step."""
    _engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    """`optimizer.step` without the wrappers for hooks and profilers. Call it under `no_grad`."""
    return partial(inspect.unwrap(type(optimizer).step), optimizer)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """There is no public way to ask. The hook by which `quantize` counts steps changes no update, and is left out."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    shared = [*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()]
    others = [hook for hook in shared if not getattr(hook, "__module__", "").startswith("lockstep.")]
    return bool(own or others or "step" in vars(optimizer))


def host_norm(tensors: Sequence[Tensor]) -> float:
    """`get_total_norm(tensors).item()` on a CPU, where that loses three digits in a large tensor and a dot does not."""
    small = [tensor for tensor in tensors if tensor.numel() <= _SMALL]
    squares = sum([norm.item() ** 2 for norm in torch._foreach_norm(small)]) if small else 0.0
    for tensor in tensors if len(small) < len(tensors) else ():
        if tensor.numel() > _SMALL:
            flat = tensor.ravel() if tensor.itemsize > 2 else tensor.float().ravel()
            squares += abs(torch.vdot(flat, flat).item())
    return math.sqrt(squares)


def add_adam_direction(
    total: Tensor, grad: Tensor, mean: Tensor, square: Tensor, betas: tuple[float, float], eps: float, factor: float
) -> None:
    """Move Adam's moments, and add factor * mean / (sqrt(square) + eps) to `total`: on a CPU, in one pass."""
    beta1, beta2 = betas
    alike = total.stride() == grad.stride() == mean.stride() == square.stride()
    if alike and total.is_cpu and total.dtype == torch.float32 and not is_dtensor(total):
        numbers: dict[str, Any] = {"lr": -factor, "beta1": beta1, "beta2": beta2, "weight_decay": 0.0, "eps": eps}
        torch._fused_adam_([total], [grad], [mean], [square], [], [_LATE], **numbers, amsgrad=False, maximize=False)
        return
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    total.addcdiv_(mean, square.sqrt().add_(eps), value=factor)


def recomputing_when_compiled() -> Any:
    """A context in which the compiler saves as little as it can without repeating a matmul. There is no public way."""
    return torch._functorch.config.patch(aggressive_recomputation=True)


def pause_gc_while_compiling() -> None:
    """Python's collector takes a fifth of the time in which the compiler runs Python. There is no public way."""
    from torch._dynamo.callback import callback_handler as handler

    if _pause_gc not in handler.start_callbacks:
        handler.register_start_callback(_pause_gc)
        handler.register_end_callback(lambda _: _paused_gc.close())


def _pause_gc(_: object) -> None:
    if gc.isenabled():
        gc.disable()
        _paused_gc.callback(gc.enable)


def has_kernels_for_this_cpu() -> bool:
    """Whether torch was built for the widest vectors that this x86 CPU has. There is no public way to ask."""
    widest = "AVX512" if torch.cpu._is_avx512_supported() else "AVX2"
    return torch.backends.cpu.get_cpu_capability() == widest


def cpu_features() -> set[str]:
    """What this x86 CPU can do, in the compiler's words. `torch.cpu.get_capabilities` is public, but newer than 2.9."""
    found = {
        ("avx2", "fma"): torch.cpu._is_avx2_supported(),
        ("avx512f",): torch.cpu._is_avx512_supported(),
        ("avx512bf16",): torch.cpu._is_avx512_bf16_supported(),
        ("amx",): torch.cpu._is_amx_tile_supported(),
    }
    return {name for names, is_there in found.items() if is_there for name in names}


@contextmanager
def replacing_cpu_kernels(replacements: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Within this, each of these aten operations calls `replacement(kernel, *arguments)`, which is given torch's own.

    That is below autograd, autocast, vmap and the compiler. No public way takes a kernel back.
    """
    new = {name: replacement for name, replacement in replacements.items() if name not in _replaced}
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, replacement in new.items():
                library.impl(name, _given_the_kernel(name, replacement), "CPU", with_keyset=True)
        _replaced.update(new)
        try:
            yield
        finally:
            _replaced.difference_update(new)


def _given_the_kernel(name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed

    def replaced(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(partial(kernel, keys), *args, **kwargs)

    return torch.compiler.disable(replaced)  # which would otherwise be compiled where a model's graph breaks


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_in_backward() -> bool:
    """There is no public way to ask."""
    return torch._C._current_graph_task_id() != -1


def is_in_transform() -> bool:
    """Whether a transform of `torch.func` is running. There is no public way to ask."""
    return torch._C._are_functorch_transforms_active()


def is_transformed(tensor: Tensor) -> bool:
    """Whether a transform of `torch.func` made it, outside which it cannot be read. There is no public way to ask."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends, as DDP and FSDP2 do. There is no public way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def autograd_context() -> object:
    """Compares unequal inside and outside a checkpointed function, or an autograd Function's forward pass."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True), torch._C._is_fwd_grad_enabled()


def despite_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` for the compiler, which refuses it inside a checkpointed block if it enters a function mode."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def only_inlined(calls_too: bool) -> Callable[[_Function], _Function]:
    """Let the compiler trace through a function, and never start at it. There is no public way.

    All modules share such a function's code, so it would soon reach the limit on recompilations.
    """
    frames = torch._C._dynamo.eval_frame
    below = frames._FrameAction.SKIP if calls_too else frames._FrameAction.DEFAULT

    def mark(function: _Function) -> _Function:
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, below))
        return function

    return mark


@only_inlined(calls_too=True)
def pop_mode(kind: type[_Mode]) -> _Mode | None:
    """Take the innermost function mode off, if it is of this kind, until `push_mode`. There is no public way."""
    return torch.overrides._pop_mode() if isinstance(torch.overrides._get_current_function_mode(), kind) else None


@constant_when_compiled
@only_inlined(calls_too=True)
def show_grouped_mm_to_modes() -> None:
    """The compiler shows a function mode only torch's public functions. There is no public way to add one."""
    if compiler := sys.modules.get("torch._dynamo.variables.torch"):
        compiler.get_overridable_functions().add(grouped_mm)


def written_out(mask: Tensor, device: torch.device) -> Tensor:
    """A mask of `torch.nn.attention.bias` only stands for one, and its own values are arbitrary. No public way."""
    return mask._materialize(device) if hasattr(mask, "_materialize") else mask


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`F.linear` of each group of rows with its own matrix. torch 2.9 has no public name for it."""
    if torch.compiler.is_exporting():  # which has no grouped matmul in fp32, so every matrix takes every row
        group = (torch.arange(x.shape[0], device=x.device)[:, None] >= ends).sum(1, keepdim=True)
        return torch.stack([(x @ weight.T).where(group == k, 0) for k, weight in enumerate(weights)]).sum(0)
    dtype = autocast_dtype(x.device) or x.dtype  # the kernel itself ignores autocast
    multiply = grouped_mm if dtype == torch.bfloat16 else _grouped_mm_uncompiled  # the compiler takes no other type
    return multiply(x.to(dtype), weights.to(dtype).mT, ends.int())


@never_compiled
def _grouped_mm_uncompiled(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return grouped_mm(x, matrices, ends)
