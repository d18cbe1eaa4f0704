"""safetensors files, written and checked without a second copy of their tensors in memory."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lockstep.core.files import replacing
from lockstep.runs.checksum import checksum, is_intact
from lockstep.runs.folder import FORMAT_VERSION

_HEADER_START = 8  # bytes, which hold its length


class Damaged(Exception):
    """The file is missing, unreadable, cut short, or not what its checksum says."""


def write(path: Path, tensors: dict[str, Tensor], header: dict[str, str] | None = None, durable: bool = False) -> None:
    """The tensors are as `on_host` gives them."""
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


def read(path: Path, check: bool = True) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and its header. They are mapped, so a tensor takes memory only where it is read."""
    try:
        path.open("rb").close()  # safetensors says of any file that it cannot open that it is missing
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        if not header.keys() >= {"crc32", "notes"} or (check and not is_intact(path)):
            raise Damaged(f"{path} is damaged")
    except SafetensorError as error:
        raise Damaged(f"{path} is damaged") from error
    except OSError as error:
        raise Damaged(f"{path} cannot be read ({error.strerror or error})") from error
    return tensors, header
