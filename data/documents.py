"""Reading the files of a text.

Its documents are whole files, or the rows of JSON Lines and Parquet files. A text that is encoded already is a .npy
array of ids, or a .bin of little-endian ids, as nanoGPT or llm.c writes.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from lockstep.core.errors import UserError, some

PIECE = 2**16  # characters that are encoded at once
_ROWS_AT_ONCE = 1024
_AS_TEXT = "To train on the file as it stands, add data.field=null."

Document = Iterable[str]  # its text, in pieces
MOST_IDS = 2**24  # far above any tokenizer's, so that bytes of another type show as such
_IDS_AT_ONCE = 2**22  # ids
_HEADER_BYTES = 1024  # of llm.c. It begins with three int32: a magic number, a version and the number of ids
_DTYPE_OF_MAGIC = {20240520: "uint16", 20240801: "uint32"}


def documents(files: Sequence[Path], field: str | None, row_end: str = "") -> Iterator[Document]:
    """A row's text is its `field`, and then `row_end`. Without a `field`, every file is plain text."""
    with_rows = {".jsonl", ".ndjson", ".parquet"}
    if all(file.suffix.lower() == ".json" for file in files):  # among other files, one is rather source code
        with_rows.add(".json")
    for file in files:
        if field is None or file.suffix.lower() not in with_rows:
            yield pieces(file)
            continue
        for text in (text + row_end for text in _texts(file, field) if text):
            yield [text[start : start + PIECE] for start in range(0, len(text), PIECE)]


def pieces(file: Path) -> Iterator[str]:
    """A file's text, in which every line ends with a line feed alone."""
    with _opened(file) as text:
        for piece in iter(partial(text.read, PIECE), ""):
            if "\0" in piece:
                raise UnicodeError("it has a zero byte")
            yield piece


@contextmanager
def _opened(file: Path) -> Iterator[TextIO]:
    try:
        with file.open(encoding="utf-8-sig") as text:
            yield text
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise UserError(f"{file} is not UTF-8 text ({cause}). Save it as UTF-8, or move it away.") from error
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error


def _texts(file: Path, field: str) -> Iterator[str | None]:
    rows = _parquet_rows(file, field) if file.suffix.lower() == ".parquet" else _json_rows(file)
    for number, row in enumerate(rows, 1):
        fields = row if isinstance(row, dict) else {field: row}
        if field not in fields or not isinstance(fields[field], str | None):
            texts = some(name for name, value in fields.items() if isinstance(value, str)) or "none"
            raise UserError(f"{file}, row {number} has no text in {field!r}. Name its field with data.field: {texts}.")
        yield fields[field] and fields[field].encode(errors="replace").decode()  # JSON may hold half a surrogate pair


def _json_rows(file: Path) -> Iterator[Any]:
    """The value on each line, or the entries of one array."""
    with _opened(file) as text:
        for number, line in enumerate(text, 1):
            try:
                if number == 1 and line.lstrip().startswith("["):
                    yield from json.loads(line + text.read())
                elif line.strip():
                    yield json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{file}, line {number} does not begin a row of JSON. Correct it. {_AS_TEXT}"
                ) from error


def _parquet_rows(file: Path, field: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(file)
        for batch in table.iter_batches(_ROWS_AT_ONCE, columns=[field] if field in table.schema_arrow.names else None):
            yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} is not a whole Parquet file ({error}). Write it again.") from error


def is_ids(file: Path) -> bool:
    return file.suffix.lower() in (".bin", ".npy")


def id_limit(file: Path, bin_dtype: str, has_headers: bool) -> int:
    """Above every id that the file may hold."""
    return min(np.iinfo(_mapped(file, bin_dtype, has_headers).dtype).max + 1, MOST_IDS)


def id_chunks(file: Path, bin_dtype: str, has_headers: bool) -> Iterator[np.ndarray]:
    is_bin = file.suffix.lower() == ".bin"
    for start in range(0, len(_mapped(file, bin_dtype, has_headers)), _IDS_AT_ONCE):
        # Mapped anew, which frees the pages before.
        ids = np.array(_mapped(file, bin_dtype, has_headers)[start : start + _IDS_AT_ONCE])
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
