"""Decoded samples in one flat file, from which a large data set is read a batch at a time."""

import hashlib
import logging
import math
import os
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import FileIO
from operator import methodcaller
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.files import PARTIAL
from lockstep.core.transfer import pins_memory, upload
from lockstep.core.trees import leaves, tree_map
from lockstep.data.dataset import Split

log = logging.getLogger("lockstep.data")

RESIDENT_BYTES = 2**29  # a data set of up to this size is held in memory
_DIGEST_BYTES = 32
_SEEKING = threading.Lock()  # splits and inputs share a file, and with it its position
_READER = ThreadPoolExecutor(1, "lockstep-prefetch")


@dataclass(frozen=True)
class OnDisk:
    """Some rows of a file, which ends with their digest. It is read and not mapped: mapped pages count as memory."""

    file: FileIO  # held open, so that another job may replace it meanwhile
    rows: Tensor
    sample_shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0  # in bytes, where a row holds several tensors
    row_bytes: int | None = None
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    _prefetched: dict[tuple[int, ...], Future[Tensor]] = field(default_factory=dict, init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.sample_shape

    def index_select(self, dim: int, index: Tensor, /) -> Tensor:
        rows = self._rows_at(index)
        pending = self._prefetched.pop(rows, None)
        batch = pending.result() if pending else self._read(rows, self._room_for(rows))
        return upload(batch.view(len(index), *self.sample_shape), self.device)

    def prefetch(self, indices: Sequence[Tensor]) -> None:
        """Start to read in a thread what `index_select` will be asked for next."""
        self._prefetched.clear()
        for rows in map(self._rows_at, indices):
            self._prefetched[rows] = _READER.submit(self._read, rows, self._room_for(rows))

    def _rows_at(self, index: Tensor) -> tuple[int, ...]:
        return tuple(self.rows[index.cpu()].tolist())

    def _room_for(self, rows: Sequence[int]) -> Tensor:
        pinned = pins_memory(self.device)
        return torch.empty(len(rows), math.prod(self.sample_shape), dtype=self.dtype, pin_memory=pinned)

    def _read(self, rows: Sequence[int], batch: Tensor) -> Tensor:
        for row, sample in zip(rows, batch.view(torch.uint8).numpy(), strict=True):
            with _SEEKING:
                self.file.seek(row * (self.row_bytes or sample.nbytes) + self.offset)
                count = self.file.readinto(sample)
            if count != sample.nbytes:
                raise UserError(f"The cache {self.file.name} was cut short while in use. Run the same command again.")
        return batch

    def to(self, device: torch.device, /) -> "OnDisk":
        return replace(self, device=device)

    def digest(self) -> bytes:
        return digest_of(self.file)

    def subset(self, index: Tensor) -> "OnDisk":
        return replace(self, rows=self.rows[index])


def digest_of(file: FileIO) -> bytes:
    with _SEEKING:
        file.seek(-_DIGEST_BYTES, os.SEEK_END)
        return file.read()


def content_bytes(file: FileIO) -> int:
    return os.fstat(file.fileno()).st_size - _DIGEST_BYTES


def splits_of(stored: Any, labels: Tensor, samples: Mapping[str, Tensor]) -> dict[str, Split]:
    """Cut `stored` (an `OnDisk`, or a tree of them) into splits, which are loaded into memory if they are small."""
    size = sum(math.prod(each.shape) * each.dtype.itemsize for each in leaves(stored))
    if size <= RESIDENT_BYTES:
        return {name: Split(*Split(stored, labels).take(of)) for name, of in samples.items()}
    log.info(f"           {size / 2**30:.1f} GiB of samples stay on disk, and are read a batch at a time")
    return {name: Split(tree_map(methodcaller("subset", of), stored), labels[of]) for name, of in samples.items()}


def cached(root: Path, source: str, version: str, chunks: Iterable[np.ndarray]) -> FileIO:
    """Open the cached file of this version of the source. If there is none, write it from `chunks` first.

    Its name ends with its size, which shows a copy that was cut short.
    """
    folder = root / "decoded"
    stem = hashlib.sha256(os.fsencode(source)).hexdigest()[:16]

    def whole() -> FileIO | None:
        with suppress(OSError):
            for path in folder.glob(f"{stem}-{version}-*"):
                if path.name.endswith(f"-{path.stat().st_size}"):
                    return FileIO(path)
        return None

    if file := whole():
        return file
    if not writable(folder):
        log.warning(f"{folder} is read-only, so every run decodes its data again. Choose another data.root.")
        return spooled(root, chunks)
    partial = folder / f"{stem}-{version}{PARTIAL}"
    with FileLock(folder / f"{stem}.lock"):
        if file := whole():
            return file
        try:
            for outdated in folder.glob(f"{stem}-*"):
                outdated.unlink()
            with partial.open("wb") as output:
                _write(output, chunks)
                os.fsync(output.fileno())
            return FileIO(partial.replace(folder / f"{stem}-{version}-{partial.stat().st_size}"))
        except OSError as error:
            raise _no_room(folder, error) from error
        finally:
            partial.unlink(missing_ok=True)


def spooled(root: Path, chunks: Iterable[np.ndarray]) -> FileIO:
    """Write `chunks` to a temporary file, which lasts as long as this process."""
    folder = root if writable(root) else Path(tempfile.gettempdir())
    try:
        with tempfile.TemporaryFile(dir=folder) as output:
            _write(cast(BinaryIO, output), chunks)
            return FileIO(os.dup(output.fileno()))
    except OSError as error:
        raise _no_room(folder, error) from error


def _write(output: BinaryIO, chunks: Iterable[np.ndarray]) -> None:
    digest = hashlib.sha256()
    for chunk in chunks:
        content = chunk.tobytes()
        digest.update(content)
        output.write(content)
    output.write(digest.digest())
    output.flush()


def writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def _no_room(folder: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write decoded samples to {folder}: {error.strerror}. Make room, or change data.root.")
