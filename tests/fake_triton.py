"""Lets `torch.compile` work on the tensors of `fake_cuda`. `install` changes the process for good.

Inductor generates its CUDA code, Triton builds each kernel for the chip, and Triton's interpreter runs it on the host.
The binaries never run.
"""

from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor import config
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from lockstep.core.torch_private import pause_gc_while_compiling
from tests import fake_cuda

binaries = {}  # by the chip and the source, so that none is built twice
launches = []  # for each, the kernel's name and the bytes of the tensors that it reads and writes

_FLOATS = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
    tl.float64: torch.float64,
}
_BUILDER = interpreter.interpreter_builder


def _build(kernel):
    """A GPU would also build other block sizes, and time them."""
    key = kernel.device_props.cc, kernel.fn.src.replace(kernel.fn.__name__, ""), str(kernel.triton_meta)
    if key not in binaries:
        binaries[key] = kernel._precompile_config(kernel.configs[0]).kernel
        assert f".target sm_{key[0]}" in binaries[key].asm["ptx"]
        assert binaries[key].asm["cubin"]


def _launch(kernel, *arguments, stream):
    named = zip(kernel.fn.arg_names, arguments, strict=False)
    sizes = [each.nbytes * (2 if name.startswith("in_out") else 1) for name, each in named if torch.is_tensor(each)]
    launches.append((kernel.fn.__name__, sum(sizes)))
    if not fake_cuda.machine.computes:
        return
    _build(kernel)
    # The interpreter takes as long for a large block as for a small one.
    sizes = {f"{axis.upper()}BLOCK": min(size, 1024) for axis, size in (kernel.size_hints or {}).items()}
    blocks = triton.Config({name: sizes.get(name, size) for name, size in kernel.configs[0].kwargs.items()})
    arguments, grid = kernel._interpret_args_grid(arguments, blocks)
    kernel.fn.fn.__globals__.update(libdevice=_Libdevice(), core=tl.core)
    with _disable_current_modes(), np.errstate(all="ignore"), ExitStack() as patches:
        patches.enter_context(mock.patch.object(triton.JITFunction, "__call__", _call))
        patches.enter_context(mock.patch.object(triton_helpers, "libdevice", _Libdevice()))
        on_host = [fake_cuda.on_host(each) if torch.is_tensor(each) else each for each in arguments]
        interpreter.InterpretedFunction(kernel.fn.fn)[grid](*on_host, **blocks.kwargs)


@cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _call(function, *args, **kwargs):
    return _interpreted(function.fn)(*args, **kwargs)


def _to_torch(handle):
    values = torch.from_numpy(np.array(handle.data))
    return values.view(_FLOATS.get(handle.dtype.scalar, values.dtype))


def _to_handle(values, dtype):
    as_bytes = values.to(_FLOATS.get(dtype, values.dtype)).contiguous().view(torch.uint8).numpy()
    return interpreter.TensorHandle(as_bytes.view(interpreter._get_np_dtype(dtype)), dtype)


def _cast(source, dtype, rounding=None, own=_BUILDER.cast_impl):
    """The interpreter's own casts to bf16 and float8 round wrongly."""
    return _to_handle(_to_torch(source), dtype.scalar) if dtype.scalar in _FLOATS else own(source, dtype)


def _approximate_division(a, b):
    """In fp32, `/` may miss by two units in the last place on a GPU. This misses by one, unless it is exact."""
    quotient = a.data / b.data
    if quotient.dtype == np.float32:
        is_inexact = np.isfinite(quotient) & (quotient.astype(np.float64) * b.data != a.data)
        quotient = np.where(is_inexact, np.nextafter(quotient, np.float32(0)), quotient)
    return interpreter.TensorHandle(quotient, a.dtype.scalar)


def _reduce(reduction, operands):
    """By halves, where the interpreter would go value by value."""
    while operands[0].shape[reduction.axis] > 1:
        halves = [np.split(each.handle.data, 2, reduction.axis) for each in operands]
        sides = (
            reduction.to_tensor(pair[k], of.dtype) for k in (0, 1) for pair, of in zip(halves, operands, strict=True)
        )
        joined = reduction.combine_fn(*sides)
        operands = joined if isinstance(joined, tuple) else (joined,)
    axes = () if reduction.keep_dims else reduction.axis
    return [reduction.to_tensor(each.handle.data.squeeze(axes), each.dtype) for each in operands]


class _Libdevice:
    """NVIDIA's mathematical functions, which the interpreter lacks, as torch's of the same names."""

    def __getattr__(self, name):
        def function(*operands):
            result = getattr(torch, {"nearbyint": "round"}.get(name, name))(*(_to_torch(x.handle) for x in operands))
            dtype = tl.int1 if result.dtype == torch.bool else operands[0].dtype
            return tl.tensor(_to_handle(result, dtype), tl.block_type(dtype, list(result.shape)))

        return function


def _empty(size, stride, dtype):
    with _disable_current_modes():
        return fake_cuda.on_device(torch.empty_strided(size, stride, dtype=dtype))


def _with_fakes_for_the_devices_constants(mode, func, types, args=(), kwargs=None, usual=FakeTensorMode.dispatch):
    kwargs = kwargs or {}
    real = [each for each in args if type(each) is torch.Tensor]
    if real and (kwargs.get("device") == fake_cuda.DEVICE or any(each.is_cuda for each in real)):
        args = tuple(mode.from_tensor(each) if type(each) is torch.Tensor else each for each in args)
    return usual(mode, func, types, args, kwargs)


def _folding_on_the_host(folder, usual=joint_graph.UniformValueConstantFolder.run):
    with fake_cuda.OnTheHost():
        return usual(folder)


def _target():
    return GPUTarget("cuda", DeviceProperties.create(fake_cuda.DEVICE).cc, 32)


def reset():
    """Forget what was compiled, and for which chip."""
    torch.compiler.reset()
    DeviceProperties.create.cache_clear()
    torch._dynamo.device_interface.caching_worker_device_properties.clear()


def install():
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=_target, get_current_device=lambda: 0))
    triton_helpers.set_driver_to_gpu = lambda: None
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    torch._C._dynamo.guards._empty_strided_cuda = _empty
    CachingAutotuner.precompile = lambda *_, **__: None
    CachingAutotuner.run = _launch
    _BUILDER.cast_impl = _BUILDER.create_fp_to_fp = _cast
    _BUILDER.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    _BUILDER.create_fdiv = _approximate_division
    interpreter.ReduceOps.generic_reduce = _reduce

    # These only save time.
    triton.knobs.compilation.disable_line_info = triton.knobs.nvidia.disable_ptxas_opt = True
    torch._dynamo.config.log_compilation_metrics = config.comment_origin = False
    torch.fx.config.do_not_emit_stack_traces = True
    pause_gc_while_compiling()

    config.compile_threads = 1
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    config.use_static_cuda_launcher = False
    config.shape_padding = False  # which it decides by timing
    joint_graph.lazy_init = lambda *_: None  # patterns for padding and attention, which take seconds to trace

    # The compiler works out constants with every dispatch mode off.
    FakeTensorMode.may_turn_const = lambda *_: False
    FakeTensorMode.dispatch = _with_fakes_for_the_devices_constants
    joint_graph.UniformValueConstantFolder.run = _folding_on_the_host
