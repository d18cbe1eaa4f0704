"""Tensors that say they are on an H100, and keep their values on the CPU. `install` changes the process for good.

They take every branch that asks for CUDA, with its autocast and torch's checks of scaled matmuls. They refuse to mix
with the host's tensors, and count operations and the host's waits. No GPU kernel, stream or compiler runs.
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
from torch.utils._mode_utils import no_dispatch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
operations, waits = Counter(), Counter()
machine = SimpleNamespace(capability=(9, 0))

_READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}
_MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ONLY_ON_CUDA = {aten._fused_rms_norm, aten._fused_rms_norm_backward}
_ADD_IN_FP32 = {aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.convolution_backward}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        with no_dispatch():
            torch.Tensor.data.__set__(self, other)
        self.on_host = other.on_host

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()


class _Everywhere(TorchDispatchMode):
    """Also sees the operations that make a tensor on the device from none."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


def _dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    fakes = {id(tensor.on_host): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
    target = kwargs.get("device") or (DEVICE if fakes else torch.device("cpu"))
    if not fakes and target.type != "cuda":
        return func(*args, **kwargs)
    _count(func, tensors, target, kwargs.get("non_blocking"))
    args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.on_host, (args, kwargs))
    results = _compute(func, args, kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs)
    if target.type != "cuda" or (func.overloadpacket is aten.copy_ and not tensors[0].is_cuda):
        return results

    def wrapped(values):
        same = fakes.get(id(values)) if func._schema.is_mutable else None
        if same is not None and same.shape != values.shape:
            same.data = OnDevice(values)
        return OnDevice(values) if same is None else same

    return tree_map_only(torch.Tensor, wrapped, results)


def _count(func, tensors, target, non_blocking):
    kind = func.overloadpacket
    mixed = len({tensor.is_cuda for tensor in tensors if tensor.is_cuda or tensor.ndim}) > 1
    if mixed and kind not in _MAY_MIX:
        raise RuntimeError(f"{func} got tensors of the host and of the device")
    moves = kind is aten._to_copy and tensors[0].device.type != target.type
    if mixed or kind in _READS or (moves and not non_blocking):
        waits[_caller()] += 1
    if not func.is_view and kind is not aten._unsafe_view and "empty" not in kind.__name__:
        operations[kind.__name__] += 1


def _caller():
    frames = reversed(traceback.extract_stack())
    frame = next(each for each in frames if "site-packages" not in each.filename and each.filename != __file__)
    return f"{frame.filename}:{frame.lineno}"


def _compute(func, args, kwargs):
    kind = func.overloadpacket
    if kind is aten._scaled_mm_v2:  # only its checks: other tests have its values
        (rows, inner), columns = args[0].shape, args[1].shape[1]
        assert (args[0].stride(), args[1].stride(), inner % 16, columns % 16) == ((inner, 1), (1, inner), 0, 0)
        checked = func(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
        return torch.zeros(rows, columns, dtype=checked.dtype)
    if kind in _ONLY_ON_CUDA:
        return decomposition_table[func](*args, **kwargs)
    if kind in (aten._softmax, aten._log_softmax) and args[2]:
        return func(args[0].float(), args[1], False)
    if func is aten.bmm.dtype:
        assert (args[0].dtype, args[1].dtype, machine.capability >= (8, 0)) == (torch.bfloat16, torch.bfloat16, True)
        operations["bmm in bf16"] += 1
        return torch.bmm(args[0].float(), args[1].float()).to(args[2])
    if kind in _ADD_IN_FP32:
        results = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(args[0].dtype), results)
    return func(*args, **kwargs)


def install():
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.c_byte.in_dll(_driver, "devices").value = 8  # autograd looks at more than the first
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.accelerator.is_available = lambda: False

    memory = 80 * 2**30
    answers = {
        **dict.fromkeys(("_lazy_init", "set_device", "synchronize", "manual_seed", "manual_seed_all", "set_rng_state")),
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        "is_current_stream_capturing": False,
        "get_rng_state": None,
        "device_count": 1,
        "current_device": 0,
        "mem_get_info": (memory, memory),
        "get_device_properties": SimpleNamespace(total_memory=memory, major=9, minor=0),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.get_device_capability = lambda *_: machine.capability
    _Everywhere().__enter__()
