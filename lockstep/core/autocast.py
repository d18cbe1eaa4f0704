"""What autocast does at present, for code that stands in for one of torch's operations or repeats it."""

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The type in which autocast would run a matmul on this device, or None while it is off."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
