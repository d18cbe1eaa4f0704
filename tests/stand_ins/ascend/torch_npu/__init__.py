from torch_npu import npu

__all__ = ["npu"]
