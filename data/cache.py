"""Decoded samples in one flat file, from which a large data set is read a batch at a time."""

import hashlib
import logging
import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from numpy.typing import ArrayLike
from torch import Tensor

from lockstep.core.containers import pins_memory, upload
from lockstep.core.errors import UserError
from lockstep.core.files import PARTIAL
from lockstep.core.trees import leaves, tree_map
from lockstep.data.dataset import Split

log = logging.getLogger("lockstep.data")

RESIDENT_BYTES = 2**29  # a data set of up to this size is held in memory
_DIGEST_BYTES = 32
_SEEKING = threading.Lock()  # splits and inputs share a file, and with it its position
_READER = ThreadPoolExecutor(1, "lockstep-prefetch")


class CacheFile(FileIO):
    """It ends with the digest of its contents. It is read and not mapped, since mapped pages count as memory."""

    @property
    def content_bytes(self) -> int:
        return os.fstat(self.fileno()).st_size - _DIGEST_BYTES

    def digest(self) -> bytes:
        return self.fill(np.empty(_DIGEST_BYTES, np.uint8), self.content_bytes).tobytes()

    def fill(self, array: np.ndarray, offset: int) -> np.ndarray:
        with _SEEKING:
            self.seek(offset)
            if self.readinto(array.data) != array.nbytes:
                raise UserError(f"The cache {self.name} was cut short while in use. Run the same command again.")
        return array


@dataclass(frozen=True)
class OnDisk:
    """Some rows of a cached file."""

    file: CacheFile  # held open, so that another job may replace it meanwhile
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
            self.file.fill(sample, row * (self.row_bytes or sample.nbytes) + self.offset)
        return batch

    def to(self, device: torch.device, /) -> "OnDisk":
        return replace(self, device=device)

    def subset(self, index: Tensor) -> "OnDisk":
        return replace(self, rows=self.rows[index])


def splits_of(stored: Any, labels: Tensor, samples: Mapping[str, Tensor]) -> dict[str, Any]:
    """Cut `stored` (an `OnDisk`, or a tree of them) into splits, which are loaded into memory if they are small."""
    size = sum(math.prod(each.shape) * each.dtype.itemsize for each in leaves(stored))
    if size <= RESIDENT_BYTES:
        return {name: Split(*Split(stored, labels).take(of)) for name, of in samples.items()}
    log.info(f"           {size / 2**30:.1f} GiB of samples stay on disk, and are read a batch at a time")
    return {name: Split(tree_map(methodcaller("subset", of), stored), labels[of]) for name, of in samples.items()}


def cached(root: Path, source: str, version: str, chunks: Iterable[np.ndarray]) -> CacheFile:
    """Open the cached file of this version of the source. If there is none, write it from `chunks` first.

    Its name ends with its size, which shows a copy that was cut short.
    """
    folder = root / "decoded"
    stem = hashlib.sha256(os.fsencode(source)).hexdigest()[:16]

    def whole() -> CacheFile | None:
        with suppress(OSError):
            for path in folder.glob(f"{stem}-{version}-*"):
                if path.name.endswith(f"-{path.stat().st_size}"):
                    return CacheFile(path)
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
            return CacheFile(partial.replace(folder / f"{stem}-{version}-{partial.stat().st_size}"))
        except OSError as error:
            raise _no_room(folder, error) from error
        finally:
            partial.unlink(missing_ok=True)


def remembered(root: Path, source: str, version: str, find: Callable[[], ArrayLike]) -> np.ndarray:
    """Whole numbers that are found once for each version of the source."""
    with cached(root, source, version, (np.asarray(call(), np.uint64) for call in [find])) as file:
        return file.fill(np.empty(file.content_bytes // 8, np.uint64), 0)


def spooled(root: Path, chunks: Iterable[np.ndarray]) -> CacheFile:
    """Write `chunks` to a temporary file, which lasts as long as this process."""
    folder = root if writable(root) else Path(tempfile.gettempdir())
    try:
        with tempfile.TemporaryFile(dir=folder) as output:
            _write(cast(BinaryIO, output), chunks)
            return CacheFile(os.dup(output.fileno()))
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
