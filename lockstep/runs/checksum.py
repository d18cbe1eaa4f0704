"""The checksum in the header of a safetensors file: a CRC-32 of its notes, and of each tensor's name and bytes."""

import json
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

_CHUNK = 2**22  # bytes


def checksum(notes: str, tensors: Iterable[tuple[str, Iterable[bytes | memoryview]]]) -> str:
    """`tensors` are in the order of their names."""
    crc = zlib.crc32(notes.encode())
    for name, chunks in tensors:
        crc = zlib.crc32(name.encode(), crc)
        for chunk in chunks:
            crc = zlib.crc32(chunk, crc)
    return str(crc)


def is_intact(path: Path) -> bool:
    """Whether a file that safetensors opens agrees with its checksum, if it has one."""
    status = path.stat()
    return _is_intact(path.absolute(), status.st_ino, status.st_ctime_ns)


@lru_cache(maxsize=2**14)  # a sweep asks about each job several times
def _is_intact(path: Path, *_version: int) -> bool:
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header = entries.pop("__metadata__", None) or {}
        data = file.tell()
        tensors = ((name, _chunks(file, data, *entries[name]["data_offsets"])) for name in sorted(entries))
        return "crc32" not in header or header["crc32"] == checksum(header.get("notes", ""), tensors)


def _chunks(file: BinaryIO, data: int, start: int, end: int) -> Iterator[bytes]:
    file.seek(data + start)
    for position in range(start, end, _CHUNK):
        yield file.read(min(_CHUNK, end - position))
