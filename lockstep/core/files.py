"""Writing files so that a reader, or a kill, never meets half of one."""

import csv
import hashlib
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError

PARTIAL = ".partial"
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def write_atomically(path: Path, content: bytes | str, durable: bool = False) -> None:
    with replacing(path, durable) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write, which then replaces `path` atomically. `durable` also syncs it to the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.unlink(missing_ok=True)  # a link would be written through
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise _cannot_write(path, error) from error


def append(path: Path, text: str) -> None:
    try:
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except OSError as error:
        raise _cannot_write(path, error) from error


def _cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write {path}: {error.strerror}. What was saved before is intact: make room or grant access, "
        "then run the same command again."
    )


def printable(text: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, as in caf\\xe9."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def to_json(value: Any, indent: int | None = None) -> str:
    """Write strict JSON, in which a number that is not finite becomes null."""

    def strict(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: strict(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return [strict(child) for child in node]
        return None if isinstance(node, float) and not math.isfinite(node) else node

    return json.dumps(strict(value), indent=indent) + "\n"


def file_digest(file: Path) -> str:
    return _sha256(file.absolute(), file.stat().st_ctime_ns, file.stat().st_size)


@lru_cache(maxsize=64)  # for the next job of a sweep
def _sha256(file: Path, *_version: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    write_atomically(path, printable(text.getvalue()))


def inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    formula = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if formula else cell
