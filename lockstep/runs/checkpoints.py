"""Checkpoints: one safetensors file each, with a checksum, replaced atomically."""

import json
import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.files import write_atomically
from lockstep.core.serialization import standalone
from lockstep.runs.folder import FORMAT_VERSION

log = logging.getLogger(__name__)

BEST = "best/"  # before the names of the weights that have done best on the validation split
_KEPT = 2


@dataclass(frozen=True)
class Checkpoint:
    step: int
    tensors: dict[str, Tensor]
    notes: dict[str, Any]
    format_version: int = FORMAT_VERSION


def save_checkpoint(run: Path, checkpoint: Checkpoint) -> None:
    folder = run / "checkpoints"
    folder.mkdir(exist_ok=True)
    tensors, notes = standalone(checkpoint.tensors), json.dumps(checkpoint.notes)
    header = {"format_version": str(FORMAT_VERSION), "notes": notes, "crc32": _checksum(tensors, notes)}
    write_atomically(folder / f"step-{checkpoint.step:09d}.safetensors", save(tensors, header), durable=True)
    for path in [path for step, path in _stored(run) if step <= checkpoint.step][_KEPT:]:
        path.unlink()


def load_checkpoint(run: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    stored = _stored(run)
    for step, path in stored:
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
            if header["crc32"] == _checksum(tensors, header["notes"]):
                return Checkpoint(step, tensors, json.loads(header["notes"]), int(header["format_version"]))
        except (SafetensorError, KeyError):
            pass
        log.warning(f"{path} is damaged; trying the checkpoint before it.")
    if stored:
        raise UserError(f"Every checkpoint in {run} is damaged. Delete its checkpoints folder to train from the start.")
    return None


def read_entries(run: Path, step: int, wanted: Callable[[str], bool]) -> dict[str, Tensor] | None:
    """Only some tensors of one step's checkpoint, or None if it is gone or damaged."""
    try:
        with safe_open(dict(_stored(run))[step], "pt") as file:
            return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
    except (KeyError, SafetensorError):
        return None


def save_weights(path: Path, weights: dict[str, Tensor]) -> None:
    write_atomically(path, save(standalone(weights)))


def _stored(run: Path) -> list[tuple[int, Path]]:
    paths = run.glob(f"checkpoints/step-{'[0-9]' * 9}.safetensors")
    return sorted(((int(path.stem.removeprefix("step-")), path) for path in paths), reverse=True)


def _checksum(tensors: dict[str, Tensor], notes: str) -> str:
    crc = zlib.crc32(notes.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(name.encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return str(crc)
