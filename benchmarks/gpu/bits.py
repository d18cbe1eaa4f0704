"""Whether `lockstep.precision.scaled_mm` gives the bits of this GPU's own FP8 matmul.

cuBLAS may split K, and does not say when. The results are large, which leaves it little reason to, and a result that
differs is compared with each even split too. A K under 512 must match unsplit.
"""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.precision import scaled_mm
from lockstep.precision.accumulators import CHAIN

Matmul = Callable[..., Tensor]  # as `torch._scaled_mm`
_COMPARED = 64  # rows and columns of a result, spread over all of it
_MOST_PARTS = 16


class Case(NamedTuple):
    inner: int
    values: str = "centred"
    left: torch.dtype = torch.float8_e4m3fn
    by_row: bool = False
    result: torch.dtype = torch.float32

    def __str__(self) -> str:
        types = f"{self.left} to {self.result}".replace("torch.", "")
        return f"K={self.inner}, {self.values} {types}{', scaled by row' if self.by_row else ''}"


def cases(accumulator: str) -> Iterator[Case]:
    """Lockstep takes an H100's row-wise matmul, and not Ada's."""
    for inner in (32, 128, 1040, 4096):
        yield from (Case(inner, values) for values in ("centred", "positive", "wide"))
        yield Case(inner, "wide", left=torch.float8_e5m2)
        yield Case(inner, result=torch.bfloat16)
        if accumulator != "ada":
            yield Case(inner, by_row=True, result=torch.bfloat16)


def compare(chip: Matmul, accumulator: str, case: Case, size: int, device: torch.device) -> dict[str, Any]:
    """`equal` is the share of the values with the chip's bits, and `equal_in_fp32` that share without the emulation."""
    generator = torch.Generator().manual_seed(0)
    a, b = (_operand(size, case, generator).to(dtype) for dtype in (case.left, torch.float8_e4m3fn))
    scale_a, scale_b = (0.5 + torch.rand(size if case.by_row else 1, 1, generator=generator) for _ in range(2))
    given = (each.to(device) for each in (a, b.T, scale_a, scale_b.view(1, -1)))
    result = chip(*given, out_dtype=case.result, use_fast_accum=accumulator.endswith("_fast")).cpu()

    some = slice(None, None, max(1, size // _COMPARED) | 1)  # an odd step meets every place in a tile
    scales = scale_a[some], scale_b[some].T

    def share(accumulator: str, parts: int = 1) -> float:
        length = CHAIN * ceil(case.inner / CHAIN / parts)
        pairs = zip(a[some].split(length, 1), b[some].split(length, 1), strict=True)
        total = sum(scaled_mm(left, right.T, 1.0, 1.0, accumulator=accumulator) for left, right in pairs)
        ours = (total * (scales[0] * scales[1])).to(case.result)
        return (ours == result[some, some]).float().mean().item()

    # Parts of one chain each would make fast accumulation look like the usual kind.
    splits = [1, *range(2, min(_MOST_PARTS, case.inner // (2 * CHAIN)) + 1)]
    parts = next((parts for parts in splits if share(accumulator, parts) == 1), None)
    row = {"equal": share(accumulator, parts or 1), "equal_in_fp32": share("fp32")}
    return row | ({"parts_of_k": parts} if parts else {"status": "failed", "reason": "no split of K gives its bits"})


def _operand(size: int, case: Case, generator: torch.Generator) -> Tensor:
    values = torch.randn(size, case.inner, generator=generator)
    if case.values == "wide":  # from the subnormals of E4M3 to its largest value
        values = (values * torch.empty_like(values).uniform_(-9, 8, generator=generator).exp2()).clamp(-448, 448)
    return values.abs() if case.values == "positive" else values
