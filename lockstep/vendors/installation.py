"""What to tell someone whose vendor's software is missing or half installed. Workers import this under Python 3.8."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from lockstep.core.errors import UserError

REMEDIES = {
    "TransformerEngine": (
        "It needs an NVIDIA GPU and: pip install --no-build-isolation 'lockstep-lab[te]'. "
        "precision.backend=auto does the same arithmetic without it."
    ),
    "apex": (
        "It is not on PyPI: build github.com/NVIDIA/apex with its CUDA extensions, or Ascend's fork. "
        "optimizer.backend=native does the same arithmetic without it."
    ),
    "torch_npu": (
        "It needs an Ascend chip, CANN with set_env.sh sourced, torch's CPU build and the torch-npu of that version. "
        "accelerator=cpu does the same arithmetic without it."
    ),
    "MS-AMP": (
        "It is not on PyPI: build github.com/Azure/MS-AMP beside torch 2.1, and name that interpreter in "
        "accelerator.python. precision.backend=auto has the same storage levels without it."
    ),
    "PopTorch": (
        "It is not on PyPI: install the Poplar SDK's wheel under Python 3.8, source the SDK's enable scripts, and name "
        "that interpreter in accelerator.python. accelerator=cpu runs the same layout without it."
    ),
}


def unavailable(vendor: str, cause: object) -> UserError:
    return UserError(f"{vendor} cannot run: {str(cause).strip().rstrip('.')}.\n{REMEDIES[vendor]} See docs/vendors.md.")


@contextmanager
def starting(vendor: str) -> Iterator[None]:
    """Around a vendor's imports and first calls. A package that lacks a library or a driver may raise anything."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise unavailable(vendor, f"{type(error).__name__}: {error}") from error
