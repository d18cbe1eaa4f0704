"""Copies from the host to a device that do not make the host wait."""

import torch
from torch import Tensor


def pins_memory(device: torch.device) -> bool:
    """Whether what is bound for this device should be pinned, which a copy needs to run in the background."""
    return device.type == "cuda" and torch.accelerator.is_available()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and pins_memory(device):
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")
