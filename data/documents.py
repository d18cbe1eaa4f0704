"""The documents of a text: whole files, or the rows of JSON Lines and Parquet files."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from lockstep.core.errors import UserError, some

PIECE = 2**16  # characters that are encoded at once
_ROWS_AT_ONCE = 1024
_AS_TEXT = "To train on the file as it stands, add data.field=null."

Document = Iterable[str]  # its text, in pieces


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
