"""Tensors that say they are on an H100, and lie in the host's memory. `install` changes the process for good.

They take every branch that asks for CUDA, with its autocast and its rules for scaled matmuls. They refuse to mix with
the host's tensors, and count operations and the host's waits. The CPU's kernels do the work, and no GPU's.
"""

import ctypes
import subprocess
import tempfile
import traceback
from collections import Counter
from types import SimpleNamespace

# Autograd asks the driver whether a device is in use. This must answer, so it is loaded before torch.
_DRIVER = """
signed char devices;
signed char device_count(void) __asm__("_ZN3c104cuda12device_countEv");
signed char device_count(void) { return devices; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = 1; return 0; }
"""
with tempfile.TemporaryDirectory() as folder:
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/driver.so"]
    subprocess.run(build, input=_DRIVER, text=True, check=True)
    _driver = ctypes.CDLL(f"{folder}/driver.so", ctypes.RTLD_GLOBAL)

import torch  # noqa: E402
import torch._dynamo  # noqa: E402
import torch.distributed.fsdp  # noqa: E402
from torch._decomp import decomposition_table  # noqa: E402
from torch._dynamo.device_interface import CudaInterface  # noqa: E402
from torch._subclasses import FakeTensor  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from tests import fake_cublas  # noqa: E402

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
operations, waits = Counter(), Counter()
matmuls = []  # of every kind, as `fake_cublas.Matmul`
machine = SimpleNamespace(capability=(9, 0), computes=True)  # if it does not, matmuls and kernels are only noted

_MEMORY = 80 * 2**30
_READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}
_MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ONLY_ON_CUDA = {aten._fused_rms_norm, aten._fused_rms_norm_backward}
_CONVOLUTIONS = {aten.convolution, aten.convolution_backward}


def on_device(tensor):
    """The same bytes, which the result keeps alive."""
    host = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    layout = {"size": tensor.shape, "stride": tensor.stride(), "storage_offset": tensor.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout | {"dtype": tensor.dtype}, storage)


def on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *layout)


class OnTheHost(TorchDispatchMode):
    """Gives each operation on the device's tensors to the CPU, those of compiled code too."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind not in (torch.Tensor, torch.nn.Parameter, FakeTensor) for kind in types):
            return NotImplemented
        is_traced = FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        if is_traced or func.is_view or torch.Tag.inplace_view in func.tags or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func.name() == "lockstep::blockwise_mm":  # whose own call is the device's
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        return _dispatch(func, args, kwargs)


def _dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    involved = any(tensor.is_cuda for tensor in tensors)
    target = kwargs.get("device") or (DEVICE if involved else torch.device("cpu"))
    if not involved and target.type != "cuda":
        return func(*args, **kwargs)
    _count(func, tensors, target, kwargs.get("non_blocking"))
    twins = {id(tensor): on_host(tensor) for tensor in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: twins[id(tensor)], (args, kwargs))
    results = _compute(func, args, kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs)
    if target.type != "cuda":
        return results
    given = {id(twins[id(tensor)]): tensor for tensor in tensors}
    return tree_map_only(torch.Tensor, lambda each: given[id(each)] if id(each) in given else on_device(each), results)


def _count(func, tensors, target, non_blocking):
    kind = func.overloadpacket
    mixed = len({tensor.is_cuda for tensor in tensors if tensor.is_cuda or tensor.ndim}) > 1
    if mixed and kind not in _MAY_MIX:
        raise RuntimeError(f"{func} got tensors of the host and of the device")
    moves = kind is aten._to_copy and tensors[0].device.type != target.type
    if mixed or kind in _READS or (moves and not non_blocking):
        waits[_caller()] += 1
    if "empty" not in kind.__name__:
        operations[kind.__name__] += 1


def _caller():
    frames = reversed(traceback.extract_stack())
    frame = next(each for each in frames if "site-packages" not in each.filename and each.filename != __file__)
    return f"{frame.filename}:{frame.lineno}"


def _compute(func, args, kwargs):
    kind = func.overloadpacket
    if kind in fake_cublas.KERNELS:
        out = kwargs.pop("out", None)
        matmul = fake_cublas.KERNELS[kind](machine.capability, *args, **kwargs)
        matmuls.append(matmul.copied() if machine.computes else matmul)
        if not machine.computes:
            return torch.empty(len(matmul.left), matmul.right.shape[1], dtype=matmul.dtype) if out is None else out
        return matmul.result() if out is None else out.copy_(matmul.result())
    if kind in _ONLY_ON_CUDA:
        return decomposition_table[func](*args, **kwargs)
    if kind in (aten._softmax, aten._log_softmax) and args[2]:
        return func(args[0].float(), args[1], False)
    if kind in _CONVOLUTIONS:  # which add in fp32
        results = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(args[0].dtype), results)
    return func(*args, **kwargs)


def _properties(*_):
    return SimpleNamespace(
        name="H100",
        major=machine.capability[0],
        minor=machine.capability[1],
        total_memory=_MEMORY,
        L2_cache_size=50 * 2**20,
        multi_processor_count=132,
        regs_per_multiprocessor=2**16,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        gcnArchName="",
    )


def _answer(name, function):
    function._dynamo_marked_constant = True
    setattr(torch.cuda, name, function)
    if hasattr(CudaInterface, name.lstrip("_")):
        setattr(CudaInterface, name.lstrip("_"), staticmethod(function))


def install():
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.c_byte.in_dll(_driver, "devices").value = 8  # autograd looks at more than the first
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.accelerator.is_available = lambda: False

    answers = {
        **dict.fromkeys(("_lazy_init", "set_device", "synchronize", "manual_seed", "manual_seed_all", "set_rng_state")),
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
        "is_current_stream_capturing": False,
        "get_rng_state": torch.get_rng_state(),
        "device_count": 1,
        "mem_get_info": (_MEMORY, _MEMORY),
    }
    for name, answer in answers.items():
        _answer(name, lambda *_, answer=answer, **__: answer)
    _answer("get_device_capability", lambda *_: machine.capability)
    _answer("get_device_properties", _properties)
    OnTheHost().__enter__()
