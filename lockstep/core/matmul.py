"""fp32 matmuls through oneDNN, on the CPUs where that is faster than torch's default.

torch gives fp32 matmuls to MKL, which leaves AVX-512 unused on AMD's CPUs. It gives them to oneDNN only while it is
allowed to round their operands to bf16. oneDNN uses that permission on AMX alone, and otherwise computes in fp32.

The permission cannot simply stay on. A call to oneDNN costs some 20 µs, which torch would also spend on tiny matmuls
and on each tile of its attention kernel. So it is given for one large matmul at a time, below autograd, autocast, vmap
and the compiler, none of which see a difference.
"""

import platform
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.core.torch_private import replacing_cpu_kernels

# Where oneDNN wins back the cost of its call, in multiply-adds. A batch goes by the size of one of its matrices, so
# that a member gets the same kernel in a stack of any size.
_FEWEST_PRODUCTS = 2**20
_FEWEST_IN_A_BATCH = 2**16
_SHORTEST_SIDE = 8  # below which the time goes into reading the other operand

# Each operation, with the place of its left operand among the arguments.
_OPERATIONS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


def fast_fp32_matmuls() -> AbstractContextManager[None]:
    """Within this, large fp32 matmuls on the CPU go to oneDNN if `prefers_onednn()`. It holds for every thread."""
    routes = {name + form: partial(_routed, left) for name, left in _OPERATIONS.items() for form in ("", ".out")}
    return replacing_cpu_kernels(routes if prefers_onednn() else {})


@cache
def prefers_onednn() -> bool:
    """Whether oneDNN is the faster on this CPU, and keeps all of fp32's bits there."""
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    cpu = _cpu_description()
    return libraries and wide and "AuthenticAMD" in cpu and "amx_" not in cpu and _keeps_every_bit()


def _cpu_description() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return "".join(iter(lambda: lines.readline().strip(), ""))  # of the first core
    except OSError:
        return platform.processor()


def _keeps_every_bit() -> bool:
    """A product with the identity shows any rounding of an operand, should a later CPU or oneDNN bring one."""
    values = torch.linspace(1, 2, 128 * 128, dtype=torch.float32, device="cpu").view(128, 128)
    identity = torch.eye(128, dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False):
        products = [_through_onednn(torch.mm, *pair) for pair in ((values, identity), (identity, values))]
    return all(product.equal(values) for product in products)


def _routed(left: int, kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if _pays(args[left], args[left + 1]):
        return _through_onednn(kernel, *args, **kwargs)
    return kernel(*args, **kwargs)


def _pays(left: Tensor, right: Tensor) -> bool:
    if left.dtype != torch.float32 or left.ndim < 2 or right.ndim < 2:
        return False
    *batch, rows, inner = left.shape
    columns = right.shape[-1]
    fewest = _FEWEST_IN_A_BATCH if batch else _FEWEST_PRODUCTS
    return rows * inner * columns >= fewest and min(rows, inner, columns) >= _SHORTEST_SIDE


def _through_onednn(matmul: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    chosen = settings.fp32_precision
    settings.fp32_precision = "bf16"
    try:
        return matmul(*args, **kwargs)
    finally:
        settings.fp32_precision = chosen
