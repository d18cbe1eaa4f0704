"""safetensors files, written and checked without a second copy of their tensors in memory."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lockstep.core.files import replacing
from lockstep.runs.folder import FORMAT_VERSION


class Damaged(Exception):
    """The file is missing, unreadable, cut short, or not what its checksum says."""


def on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors takes them: dense, contiguous, and each in memory of its own. Only the others are copied."""
    found = {}
    storages = set()
    for name, tensor in tensors.items():
        dense = tensor.detach().to_dense()
        storage = dense.untyped_storage().data_ptr()
        found[name] = dense.to("cpu", copy=storage in storages, memory_format=torch.contiguous_format).contiguous()
        storages.add(storage)
    return found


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


def checked_header(tensors: dict[str, Tensor], notes: str) -> dict[str, str]:
    return {"format_version": str(FORMAT_VERSION), "notes": notes, "crc32": _checksum(sorted(tensors.items()), notes)}


def read(path: Path, check: bool = True) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and its header. They are mapped, so a tensor takes memory only where it is read."""
    try:
        path.open("rb").close()  # safetensors says of any file that it cannot open that it is missing
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        one_at_a_time = ((name, _mapped_alone(path, name)) for name in sorted(tensors))
        if check and header["crc32"] != _checksum(one_at_a_time, header["notes"]):
            raise Damaged(f"{path} is damaged")
    except (SafetensorError, KeyError) as error:
        raise Damaged(f"{path} is damaged") from error
    except OSError as error:
        raise Damaged(f"{path} cannot be read ({error.strerror or error})") from error
    return tensors, header


def _mapped_alone(path: Path, name: str) -> Tensor:
    """Map one tensor by itself, so that its pages are released as soon as it is."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _checksum(tensors: Iterable[tuple[str, Tensor]], notes: str) -> str:
    crc = zlib.crc32(notes.encode())
    for name, tensor in tensors:
        crc = zlib.crc32(name.encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.flatten().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data, crc)
    return str(crc)
