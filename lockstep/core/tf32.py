"""An fp32 that is not TF32, for comparisons whose tolerance is that of fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """Whichever of torch's two interfaces a user has chosen TF32 with.

    The older flags raise when read while they disagree with `fp32_precision`, so both are set, and both restored.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    operations = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    chosen = [operation.fp32_precision for operation in operations]

    def choose(precisions: list[str]) -> None:
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision

    exact = ["ieee"] * len(operations)
    choose(exact)
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        cudnn_allowed = cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        cudnn_allowed = True
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    choose(exact)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        cudnn.allow_tf32 = cudnn_allowed
        choose(chosen)
