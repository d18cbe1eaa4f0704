"""Text that is encoded already: a .npy array of ids, or a .bin of little-endian ids, as nanoGPT or llm.c writes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lockstep.core.errors import UserError

MOST_IDS = 2**24  # far above any tokenizer's, so that bytes of another type show as such
_CHUNK = 2**22  # ids
_HEADER_BYTES = 1024  # of llm.c. It begins with three int32: a magic number, a version and the number of ids
_DTYPE_OF_MAGIC = {20240520: "uint16", 20240801: "uint32"}


def is_ids(file: Path) -> bool:
    return file.suffix.lower() in (".bin", ".npy")


def id_limit(file: Path, bin_dtype: str, has_headers: bool) -> int:
    """Above every id that the file may hold."""
    return min(np.iinfo(_mapped(file, bin_dtype, has_headers).dtype).max + 1, MOST_IDS)


def id_chunks(file: Path, bin_dtype: str, has_headers: bool) -> Iterator[np.ndarray]:
    is_bin = file.suffix.lower() == ".bin"
    for start in range(0, len(_mapped(file, bin_dtype, has_headers)), _CHUNK):
        # Mapped anew, which frees the pages before.
        ids = np.array(_mapped(file, bin_dtype, has_headers)[start : start + _CHUNK])
        if ids.min() < 0 or int(ids.max()) >= MOST_IDS:
            wrong = ids.min() if ids.min() < 0 else ids.max()
            fix = "Check data.dtype" if is_bin else "Give only ids, without padding"
            raise UserError(f"{file} has the id {wrong:,}, and an id is from 0 to {MOST_IDS - 1:,}. {fix}.")
        if is_bin and not start and len(ids) > 2 and ids.any() and not ids[1::2].any():
            raise UserError(f"Read as {bin_dtype}, every second id of {file} is 0. Set data.dtype to a wider type.")
        yield ids


def _mapped_bin(file: Path, dtype: str, has_headers: bool) -> np.ndarray:
    header = np.fromfile(file, "<i4", 3).tolist()
    if not (has_headers and len(header) == 3 and header[0] in _DTYPE_OF_MAGIC):
        return np.memmap(file, np.dtype(dtype).newbyteorder("<"), mode="r")
    ids = np.memmap(file, np.dtype(_DTYPE_OF_MAGIC[header[0]]).newbyteorder("<"), mode="r", offset=_HEADER_BYTES)
    if len(ids) != header[2]:
        raise UserError(f"{file} has {len(ids):,} ids, and its header says {header[2]:,}. Write or copy it again.")
    return ids


def _mapped(file: Path, bin_dtype: str, has_headers: bool) -> np.ndarray:
    try:
        if file.suffix.lower() == ".bin":
            return _mapped_bin(file, bin_dtype, has_headers)
        ids = np.lib.format.open_memmap(file, mode="r")
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, EOFError) as error:
        fix = "Check data.dtype" if file.suffix.lower() == ".bin" else "Write it with numpy.save"
        raise UserError(f"{file} is not a whole array of ids ({str(error).rstrip('.')}). {fix}.") from error
    if ids.dtype.kind not in "iu" or ids.ndim != 1:
        raise UserError(f"{file} is {ids.dtype} {list(ids.shape)}. Give whole numbers along one axis.")
    return ids
