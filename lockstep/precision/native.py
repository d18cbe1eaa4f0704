"""The quantised matmul of a CPU in C++, as operators that eager code, vmap and the compiler can all call.

`casts.py` and `matmuls.emulated` are its reference: the same codes and scales, and the same products but for the
order of the sums.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.core.trees import tree_map
from lockstep.native.build import ONEDNN, library
from lockstep.precision.casts import SCALE_RULES, Cast, transformed
from lockstep.precision.formats import smallest_normal
from lockstep.precision.rotations import RandomHadamard, hadamard
from lockstep.precision.scales import COMPARING, MS_EDEN

_ARGUMENT = struct.Struct("P8q4f7iPqPq")  # argument.h's
_FIXED_ROTATION, _RANDOM_ROTATION = 16, 128  # rotations.h's
_READINGS = 5  # readings.h's
_LONGEST_BLOCK = 2**31 - 1
# at::native::cpublas::brgemm for bf16, and brgemm_release
_ONEDNN_SYMBOLS = (
    "_ZN2at6native7cpublas6brgemmEllllllbPKN3c108BFloat16ES5_Pfb",
    "_ZN2at6native7cpublas14brgemm_releaseEb",
)


class Operand(NamedTuple):
    """What `quantize_operand` takes. With `noise_is_transposed`, the matrix rounds as its transpose would."""

    matrix: Tensor
    cast: Cast
    delayed_scale: Tensor | None = None
    number: int = 0
    noise_is_transposed: bool = False


def takes(cast: Cast) -> bool:
    """Whether the kernel has this cast. It has rotations and the rules that read whole blocks in their usual sizes."""
    if not cast.rounds or not isinstance(cast.scale, str):
        return False
    if isinstance(cast.transform, RandomHadamard) and cast.transform.size != _RANDOM_ROTATION:
        return False
    return cast.block in ((1, 16), (16, 16)) or cast.scale not in (*COMPARING, MS_EDEN)


def matmul(a: Operand, b: Operand, key: Tensor | None, path: str, adder: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
    """a @ b.T in fp32, and the amaxes of the two. A transform of the user's own runs in torch, before both.

    With an `Adder` it adds as that tensor core does.
    """
    matrices = _matrix(a), _matrix(b)
    return _quantized_matmul(*matrices, _scale(a), _scale(b), key, _numbers(a), _numbers(b), [*adder], path, 0)


def readings(operand: Operand, key: Tensor | None, path: str) -> Tensor:
    """The `READINGS` of what its cast does to an operand."""
    return _cast_readings(_matrix(operand), _scale(operand), key, _numbers(operand), path, 0)


def rounded(operand: Operand, key: Tensor | None, path: str) -> Tensor:
    """An operand's codes times their inverse scales."""
    return _rounded(_matrix(operand), _scale(operand), key, _numbers(operand), _rotation(operand.cast), path, 0)


def has_own_transform(cast: Cast) -> bool:
    return cast.transform is not None and not _rotation(cast)


def _rotation(cast: Cast) -> int:
    """How many values the kernel rotates together."""
    if isinstance(cast.transform, RandomHadamard):
        return cast.transform.size
    return _FIXED_ROTATION if cast.transform is hadamard else 0


def _columns(matrix: Tensor, rotation: int) -> int:
    return matrix.shape[-1] + (-matrix.shape[-1] % rotation if rotation else 0)


def codes_and_scales(operand: Operand, key: Tensor | None, path: str) -> tuple[Tensor, Tensor]:
    """The codes that `matmul` multiplies, and the inverse scale of each, for comparing with the reference's."""
    matrix = _matrix(operand)
    columns = _columns(matrix, _rotation(operand.cast))
    codes, inverse_scales = matrix.new_empty(2, *matrix.shape[:-1], columns)
    argument = _argument(matrix, _numbers(operand), _scale(operand), key, 0)
    library(path).codes_and_scales(argument, _address(codes), _address(inverse_scales), torch.get_num_threads())
    return codes, inverse_scales


def _matrix(operand: Operand) -> Tensor:
    if not has_own_transform(operand.cast):
        return operand.matrix.float()
    with torch.autocast("cpu", enabled=False):
        return transformed(operand.matrix, operand.cast).float()


def _scale(operand: Operand) -> Tensor | None:
    return None if operand.delayed_scale is None else operand.delayed_scale.float()


def _numbers(operand: Operand) -> list[float]:
    """The fields of cast.h's `Cast`."""
    cast = operand.cast
    format = cast.format
    block = [min(size or 0, _LONGEST_BLOCK) for size in cast.block]
    flags = [_rotation(cast), cast.stochastic, operand.number, operand.noise_is_transposed]
    whole = [float(number) for number in (*block, SCALE_RULES.index(cast.scale), *flags)]
    return [format.lowest, format.largest, smallest_normal(format), 2.0**-format.mantissa_bits, *whole]


def _argument(matrix: Tensor, cast: Sequence[float], scale: Tensor | None, key: Tensor | None, stacked: int) -> bytes:
    """The matrix is [members, groups, rows, inner], where members stand only if `stacked`, and groups may be absent."""
    shape, strides = list(matrix.shape), list(matrix.stride())
    for axis, is_missing in enumerate((not stacked, matrix.ndim - stacked == 2)):
        if is_missing:
            shape.insert(axis, 1)
            strides.insert(axis, 0)
    by_member = [
        (0, 0) if each is None else (each.data_ptr(), each.stride(0) if stacked else 0) for each in (scale, key)
    ]
    return _ARGUMENT.pack(
        matrix.data_ptr(), *shape, *strides, *cast[:4], *map(int, cast[4:]), *by_member[0], *by_member[1]
    )


def _address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


@cache
def _onednn(path: str) -> Any:
    """product.h's `OneDnn`."""
    if path != ONEDNN:
        return (ctypes.c_void_p * 2)()
    aten = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    return (ctypes.c_void_p * 2)(*(ctypes.cast(aten[name], ctypes.c_void_p) for name in _ONEDNN_SYMBOLS))


def _check(failed: int, matrix: Tensor) -> None:
    if failed:
        raise torch.OutOfMemoryError(f"There is no memory to quantise a matrix shaped {list(matrix.shape)}.")


def _empty_product(a: Tensor, b: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    stacked = others[-1]
    return a.new_empty(*a.shape[:-1], b.shape[-2]), a.new_empty(*a.shape[:stacked], 2)


def _multiply(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    key: Tensor | None,
    cast_a: Sequence[float],
    cast_b: Sequence[float],
    adder: Sequence[int],
    path: str,
    stacked: int,
) -> tuple[Tensor, Tensor]:
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-1] or not (a.numel() and b.numel()):
        raise RuntimeError(f"Matrices shaped {list(a.shape)} and {list(b.mT.shape)} cannot be multiplied.")
    product, amaxes = _empty_product(a, b, stacked)
    arguments = _argument(a, cast_a, scale_a, key, stacked), _argument(b, cast_b, scale_b, key, stacked)
    results = _address(product), _address(amaxes)
    threads = torch.get_num_threads()
    if adder:  # its vectors of bytes would need more than the other paths ask of AVX-512
        _check(library("avx2", "tensor_core").tensor_core_matmul(*arguments, *results, *adder, threads), b)
    else:
        _check(library(path).quantized_matmul(*arguments, *results, _onednn(path), threads), b)
    return product, amaxes


def _empty_readings(matrix: Tensor, *others: Any) -> Tensor:
    stacked = others[-1]
    return matrix.new_empty(*matrix.shape[:stacked], _READINGS)


def _read(
    matrix: Tensor, scale: Tensor | None, key: Tensor | None, cast: Sequence[float], path: str, stacked: int
) -> Tensor:
    found = _empty_readings(matrix, stacked)
    argument = _argument(matrix, cast, scale, key, stacked)
    _check(library(path).cast_readings(argument, _address(found), torch.get_num_threads()), matrix)
    return found


def _empty_rounded(matrix: Tensor, *others: Any) -> Tensor:
    rotation = others[-3]
    return matrix.new_empty(*matrix.shape[:-1], _columns(matrix, rotation))


def _round(
    matrix: Tensor,
    scale: Tensor | None,
    key: Tensor | None,
    cast: Sequence[float],
    rotation: int,
    path: str,
    stacked: int,
) -> Tensor:
    values = _empty_rounded(matrix, rotation, path, stacked)
    argument = _argument(matrix, cast, scale, key, stacked)
    _check(library(path).rounded(argument, _address(values), torch.get_num_threads()), matrix)
    return values


def _vmapped(operator: Callable[..., Any], info: Any, dims: Any, *arguments: Any) -> tuple[Any, int]:
    """Every tensor gets an axis of members, which takes in that of an inner vmap."""
    *others, stacked = arguments

    def by_member(value: Any, dim: int | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)
        return value.flatten(0, stacked)

    results = operator(*map(by_member, others, dims), 1)
    return tree_map(lambda each: each.unflatten(0, (info.batch_size, -1)) if stacked else each, results), 0


def _register(schema: str, run: Callable[..., Any], empty: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.library.custom_op` would do, at several times the cost of a call."""
    name = _LIBRARY.define(schema)
    operator = getattr(torch.ops.lockstep, name).default
    _LIBRARY.impl(name, run, "CPU")
    torch.library.register_fake(operator, empty, lib=_LIBRARY)
    torch.library.register_vmap(operator, partial(_vmapped, operator), lib=_LIBRARY)
    return operator


_LIBRARY = torch.library.Library("lockstep", "FRAGMENT")
_quantized_matmul = _register(
    "quantized_matmul(Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? key, float[] cast_a, "
    "float[] cast_b, int[] adder, str path, int stacked) -> (Tensor, Tensor)",
    _multiply,
    _empty_product,
)
_rounded = _register(
    "rounded(Tensor matrix, Tensor? scale, Tensor? key, float[] cast, int rotation, str path, int stacked) -> Tensor",
    _round,
    _empty_rounded,
)
_cast_readings = _register(
    "cast_readings(Tensor matrix, Tensor? scale, Tensor? key, float[] cast, str path, int stacked) -> Tensor",
    _read,
    _empty_readings,
)
