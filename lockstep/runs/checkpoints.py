"""Checkpoints: one safetensors file each, with a checksum, replaced atomically.

Where the ranks divide tensors, each first writes its pieces to a part of its own. The checkpoint's file names the
parts and is written last, so a checkpoint is there whole or not at all.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.pieces import Divided, Pieces, joined
from lockstep.core.serialization import on_host
from lockstep.core.world import ALONE, World
from lockstep.migration.records import upgrade_notes
from lockstep.runs import tensor_files
from lockstep.runs.folder import FORMAT_VERSION, RunFolder
from lockstep.runs.tensor_files import Damaged, checked_header

log = logging.getLogger(__name__)

BEST = "best/"  # before the names of the weights that have done best on the validation split
_KEPT = 2


@dataclass(frozen=True)
class Checkpoint:
    step: int
    tensors: dict[str, Divided]
    notes: dict[str, Any]
    format_version: int = FORMAT_VERSION


def save_checkpoint(run: Path, checkpoint: Checkpoint, world: World = ALONE) -> None:
    """Every rank calls this. Rank 0 writes the tensors that all have whole."""
    folder = run / "checkpoints"
    stem = f"step-{checkpoint.step:09d}"
    pieces = {name: tensor for name, tensor in checkpoint.tensors.items() if isinstance(tensor, Pieces)}
    parts = world.gather(_save_part(folder, f"{stem}.rank{world.rank}", pieces)) if pieces else []
    if world.rank:
        return
    folder.mkdir(exist_ok=True)
    tensors = on_host({name: tensor for name, tensor in checkpoint.tensors.items() if isinstance(tensor, Tensor)})
    header = checked_header(tensors, json.dumps(checkpoint.notes | ({"parts": parts} if parts else {})))
    tensor_files.write(folder / f"{stem}.safetensors", tensors, header, durable=True)
    _delete_outdated(run, checkpoint.step, parts)


def _save_part(folder: Path, stem: str, pieces: dict[str, Pieces]) -> str:
    """The checksum is in the file's name, so saving a step again never spoils the parts that it had before."""
    folder.mkdir(exist_ok=True)
    tensors = on_host({name: tensor.own[1] for name, tensor in pieces.items()})
    places = {name: {"shape": list(tensor.shape), "start": tensor.own[0]} for name, tensor in pieces.items()}
    header = checked_header(tensors, json.dumps(places))
    path = folder / f"{stem}.{int(header['crc32']):08x}.safetensors"
    tensor_files.write(path, tensors, header, durable=True)
    return path.name


def _delete_outdated(run: Path, newest: int, own_parts: list[str]) -> None:
    for path in [path for step, path in _stored(run) if step <= newest][_KEPT:]:
        path.unlink()
    others = {path.stem for step, path in _stored(run) if step != newest}
    for part in run.glob("checkpoints/step-*.rank*"):
        if part.name not in own_parts and part.name.partition(".")[0] not in others:
            part.unlink()
    for abandoned in run.glob("checkpoints/.tmp*"):  # by safetensors, when it was killed
        abandoned.unlink()


def load_checkpoint(run: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    stored = _stored(run)
    for step, path in stored:
        try:
            return _read(step, path, check=True)
        except Damaged as damaged:
            log.warning(f"{damaged}; trying the checkpoint before it.")
    if stored:
        raise UserError(
            f"Every checkpoint in {run} is damaged or unreadable. Restore one, or delete its checkpoints folder to "
            "train from the start."
        )
    return None


def _read(step: int, path: Path, check: bool) -> Checkpoint:
    whole, header = tensor_files.read(path, check)
    notes = upgrade_notes(json.loads(header["notes"]))
    divided: dict[str, Pieces] = {}
    for part in notes.pop("parts", ()):
        runs, own = tensor_files.read(path.with_name(part), check)
        for name, place in json.loads(own["notes"]).items():
            pieces = divided.setdefault(name, Pieces(torch.Size(place["shape"]), {}))
            if len(runs[name]):
                pieces.slices[place["start"]] = runs[name]
    return Checkpoint(step, {**whole, **divided}, notes, int(header["format_version"]))


def read_entries(run: Path, step: int, wanted: Callable[[str], bool]) -> dict[str, Tensor] | None:
    """Only some tensors of one step's checkpoint, or None if it is gone or damaged."""
    try:
        tensors = _read(step, dict(_stored(run))[step], check=False).tensors
    except (KeyError, Damaged):
        return None
    return {name: joined(tensor) for name, tensor in tensors.items() if wanted(name)}


def _stored(run: Path) -> list[tuple[int, Path]]:
    return list(RunFolder(run).checkpoints().items())
