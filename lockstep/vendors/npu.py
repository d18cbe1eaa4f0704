"""Huawei's Ascend chips, through torch_npu."""

from collections.abc import Callable
from functools import partial

import torch

from lockstep.vendors.installation import starting, unavailable


def npu_count() -> int:
    """Count the NPUs. Importing torch_npu here is also what gives torch the device type, and hccl."""
    with starting("torch_npu"):
        import torch_npu

        if not torch_npu.npu.is_available():
            raise unavailable("torch_npu", "it finds no NPU")
        return torch_npu.npu.device_count()


def select_npu(index: int) -> torch.device:
    import torch_npu

    torch_npu.npu.set_device(index)
    return torch.device("npu", index)


def overflow_flag() -> Callable[[], bool] | None:
    """Chips before the 910B saturate where others give infinity, and raise a flag. This reads and lowers it."""
    from torch_npu.npu import utils

    return None if utils.is_support_inf_nan() else partial(utils.npu_check_overflow, 0.0)
