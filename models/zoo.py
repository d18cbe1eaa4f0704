"""timm's models."""

from __future__ import annotations

from typing import Any

from torch import nn

from lockstep.core.errors import UserError


def from_timm(model_name: str, **arguments: Any) -> nn.Module:
    import timm

    try:
        return timm.create_model(model_name, **arguments)
    except Exception as error:  # a failed download raises whatever the hub's HTTP client does
        fix = "Check the network, or set model.pretrained=false" if arguments["pretrained"] else "Check the +model keys"
        raise UserError(f"timm cannot build {model_name}: {str(error).splitlines()[0]}\n{fix}.") from error
