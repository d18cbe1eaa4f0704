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
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.files import replacing
from lockstep.core.pieces import Divided, Pieces, joined
from lockstep.core.serialization import on_host
from lockstep.core.world import ALONE, World
from lockstep.migration.configs import upgrade_notes
from lockstep.runs.folder import FORMAT_VERSION, RunFolder, checksum, is_intact

log = logging.getLogger(__name__)

BEST = "best/"  # before the names of the weights that have done best on the validation split
_KEPT = 2
_HEADER_START = 8  # bytes, which hold its length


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
    write_tensors(folder / f"{stem}.safetensors", tensors, header, durable=True)
    _delete_outdated(run, checkpoint.step, parts)


def _save_part(folder: Path, stem: str, pieces: dict[str, Pieces]) -> str:
    """The checksum is in the file's name, so saving a step again never spoils the parts that it had before."""
    folder.mkdir(exist_ok=True)
    tensors = on_host({name: tensor.own[1] for name, tensor in pieces.items()})
    places = {name: {"shape": list(tensor.shape), "start": tensor.own[0]} for name, tensor in pieces.items()}
    header = checked_header(tensors, json.dumps(places))
    path = folder / f"{stem}.{int(header['crc32']):08x}.safetensors"
    write_tensors(path, tensors, header, durable=True)
    return path.name


def _delete_outdated(run: Path, newest: int, own_parts: list[str]) -> None:
    stored = RunFolder(run).checkpoints()
    for step in [step for step in stored if step <= newest][_KEPT:]:
        stored.pop(step).unlink()
    others = {path.stem for step, path in stored.items() if step != newest}
    for part in run.glob("checkpoints/step-*.rank*"):
        if part.name not in own_parts and part.name.partition(".")[0] not in others:
            part.unlink()
    for abandoned in run.glob("checkpoints/.tmp*"):  # by safetensors, when it was killed
        abandoned.unlink()


def load_checkpoint(run: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    stored = RunFolder(run).checkpoints()
    for step, path in stored.items():
        try:
            return _read(step, path, check=True)
        except _Damaged as damaged:
            log.warning(f"{damaged}; trying the checkpoint before it.")
    if stored:
        raise UserError(
            f"Every checkpoint in {run} is damaged or unreadable. Restore one, or delete its checkpoints folder to "
            "train from the start."
        )
    return None


def _read(step: int, path: Path, check: bool) -> Checkpoint:
    whole, header = _read_tensors(path, check)
    notes = upgrade_notes(json.loads(header["notes"]))
    divided: dict[str, Pieces] = {}
    for part in notes.pop("parts", ()):
        runs, own = _read_tensors(path.with_name(part), check)
        for name, place in json.loads(own["notes"]).items():
            pieces = divided.setdefault(name, Pieces(torch.Size(place["shape"]), {}))
            if len(runs[name]):
                pieces.slices[place["start"]] = runs[name]
    return Checkpoint(step, {**whole, **divided}, notes, int(header["format_version"]))


def read_entries(run: Path, step: int, wanted: Callable[[str], bool]) -> dict[str, Tensor] | None:
    """Only some tensors of one step's checkpoint, or None if it is gone or damaged."""
    try:
        tensors = _read(step, RunFolder(run).checkpoints()[step], check=False).tensors
    except (KeyError, _Damaged):
        return None
    return {name: joined(tensor) for name, tensor in tensors.items() if wanted(name)}


class _Damaged(Exception):
    """The file is missing, unreadable, cut short, or not what its checksum says."""


def write_tensors(
    path: Path, tensors: dict[str, Tensor], header: dict[str, str] | None = None, durable: bool = False
) -> None:
    """The tensors are as `on_host` gives them, and are written and checked without a second copy in memory."""
    with replacing(path, durable) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(tensors, partial, header)
        except SafetensorError as error:
            raise OSError(None, str(error)) from error
        partial.chmod(mode)  # safetensors leaves the file to its owner alone
        _sort_header(partial, header or {})


def _sort_header(path: Path, header: dict[str, str]) -> None:
    """safetensors writes the entries in a random order, and the same weights should give the same file."""
    in_order = json.dumps({"__metadata__": header}, sort_keys=True, separators=(",", ":")).encode()[:-1]
    with path.open("r+b") as file:
        file.seek(_HEADER_START)
        if sorted(file.read(len(in_order))) == sorted(in_order):
            file.seek(_HEADER_START)
            file.write(in_order)


def checked_header(tensors: dict[str, Tensor], notes: str = "") -> dict[str, str]:
    crc = checksum(notes, ((name, _bytes(tensors[name])) for name in sorted(tensors)))
    return {"format_version": str(FORMAT_VERSION), "notes": notes, "crc32": crc}


def _bytes(tensor: Tensor) -> list[memoryview]:
    flat = tensor.flatten().as_strided([tensor.numel()], [1])
    return [flat.view(torch.uint8).numpy().data] if tensor.numel() else []


def _read_tensors(path: Path, check: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and its header. They are mapped, so a tensor takes memory only where it is read."""
    try:
        path.open("rb").close()  # safetensors says of any file that it cannot open that it is missing
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        if not header.keys() >= {"crc32", "notes"} or (check and not is_intact(path)):
            raise _Damaged(f"{path} is damaged")
    except SafetensorError as error:
        raise _Damaged(f"{path} is damaged") from error
    except OSError as error:
        raise _Damaged(f"{path} cannot be read ({error.strerror or error})") from error
    return tensors, header
