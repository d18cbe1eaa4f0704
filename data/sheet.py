"""A CSV, TSV or Parquet file as columns of text, however it was saved."""

import csv
import io
import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from lockstep.core.errors import UserError, nearest

log = logging.getLogger("lockstep.data")

MAX_COLUMNS = 20_000
_NAME_THEM = "train with data.header=[NAME,...], or with data.header=false for the names column_1, column_2 and so on."
NO_HEADER = f"It seems to have no header. Add one, or {_NAME_THEM}"
# A guess among more code pages would garble some Windows-1252 files that have few accents.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SEPARATORS = ",;\t|"
_TITLE_LINES = 100
_TOTAL = re.compile("(grand )?totals?:?|sum:?", re.IGNORECASE)
_CHUNK_CELLS = 500_000
_TEXT = "string[pyarrow]"
_HALF_QUOTED = re.compile(r'(?:^|(?<=[\t\r\n])) *"(?!(?:[^"\t\r\n]|"")*+" *(?:[\t\r\n]|$))')  # a cell between tabs

csv.field_size_limit(2**31 - 1)


@dataclass(frozen=True)
class Sheet:
    path: Path
    cells: pd.DataFrame  # without spaces around them, and indexed by their row in the file, from 1
    separator: str = ","
    header: tuple[str, ...] = ()  # the names that the columns were given, if the file has none

    def fault(self, column: str, wrong: ArrayLike, problem: str) -> UserError:
        """An error that names the first cell that is marked as `wrong`."""
        row = self.cells.index[np.asarray(wrong, bool).argmax()]
        return UserError(f"{self.path}, row {row}, column {column!r}: {self.cells[column][row][:60]!r} {problem}")


def read_sheet(
    path: Path,
    needed: Sequence[str],
    wanted: Callable[[str], bool],
    header: bool | Sequence[str] = True,
    keeps_empty: bool = False,
) -> Sheet:
    """The `wanted` columns of a file that must have the `needed` ones, in any letter case, in its header.

    For a file that may have none, `header` gives the names, or is False to number the columns.
    With `keeps_empty`, a row whose cells are all empty is a row too.
    """
    exact = set(needed)

    def choose(names: list[str]) -> dict[str, int]:
        if len(names) > MAX_COLUMNS:
            raise UserError(f"{path} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. Remove some.")
        respelled = {name.casefold(): name for name in exact - set(names)}
        names = [name if name in exact else respelled.get(name.casefold(), name) for name in names]
        counts = Counter(names)
        hint = f" {NO_HEADER}" if any(re.fullmatch("-?[0-9.,]+", name) for name in names) else ""
        if not hint and exact.isdisjoint(names):
            hint = f" If it has no header, {_NAME_THEM}"
        for name in needed:
            if name not in counts:
                raise UserError(f"{path} has no column {name!r}. Nearest: {nearest(name, names or [''])[:60]!r}.{hint}")
        chosen = {name: position for position, name in enumerate(names) if name and wanted(name)}
        if repeated := [name for name in chosen if counts[name] > 1]:
            raise UserError(f"{path} has more than one column {repeated[0]!r}. Give each its own name.{hint}")
        return chosen

    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        given = header if isinstance(header, bool) else {name: wanted(name) for name in header}
        sheet = _parquet(path, choose) if is_parquet else _delimited(path, needed, choose, given, keeps_empty)
    except OSError as error:
        raise UserError(f"Cannot read the table {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not whole {error.encoding} ({error.reason}). Save it as CSV in UTF-8.") from error
    if sheet.cells.empty:
        raise UserError(f"{path} has no rows under its header.")
    for name, cell in sheet.cells.iloc[-1].items():
        if _TOTAL.fullmatch(cell) and (last := sheet.cells[name] == cell).sum() == 1 < len(last):
            raise sheet.fault(
                name, last, "looks like a sum of the rows above. Remove the row or, if it is data, move it up."
            )
    return sheet


def _parquet(path: Path, choose: Callable[[list[str]], dict[str, int]]) -> Sheet:
    try:
        file = pq.ParquetFile(path)
        header = ["" if name.startswith("__index_level_") else _tidy(name) for name in file.schema_arrow.names]
        chosen = choose(header)
        table = file.read()
    except pa.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Write it again.") from error
    cells = {}
    for name, position in chosen.items():
        try:
            cells[name] = pd.Series(table[position].cast(pa.string()), dtype=_TEXT)
        except pa.ArrowException as error:
            raise UserError(f"{path}, column {name!r} holds {table[position].type}. Add it to data.ignore.") from error
    tidy = {name: column.fillna("").str.strip().str.normalize("NFC") for name, column in cells.items()}
    return Sheet(path, pd.DataFrame(tidy).set_axis(range(1, len(table) + 1)))


def _delimited(
    path: Path,
    needed: Sequence[str],
    choose: Callable[[list[str]], dict[str, int]],
    given: bool | dict[str, bool],
    keeps_empty: bool,
) -> Sheet:
    """Read a text file. `given` is whether it has a header, or else the columns' names and whether each is wanted."""
    text = unicodedata.normalize("NFC", _text(path))
    lines = list(itertools.islice(_lines(text), _TITLE_LINES))
    sought = needed if isinstance(given, bool) else [name for name in given if given[name]]
    separator, above, is_whole = _find_header(lines, sought)
    has_header = given if isinstance(given, bool) else is_whole
    if has_header:
        if above:
            log.info(f"           {path}: the header is in row {above + 1}, and what is above it is left out")
        records = _records(path, text, separator, above)
        header = [_tidy(name) for name in next(records, (0, []))[1]]
    else:  # commas come last, since they may be decimal marks
        separator = max(reversed(_SEPARATORS), key=lambda each: sum(each in line for line in lines))
        records = _records(path, text, separator, 0)
        first: list[str] = next((record for _, record in _records(path, text, separator, 0) if any(record)), [""])
        if isinstance(given, bool):
            header = [f"column_{position + 1}" for position in range(len(first))]
        else:
            header = list(sought if len(first) == len(sought) else given)
    chosen = choose(header)
    if not header[0]:
        log.info(f"           {path}: the first column has no name, as an index has none, and is left out")
    width = max(chosen.values()) + 1
    rows = _rows(path, header, records, keeps_empty)
    numbers: list[int] = []
    chunks = []
    while chunk := dict(itertools.islice(rows, _CHUNK_CELLS // len(header))):  # Python's strings are bulky
        numbers.extend(chunk)
        flat = pa.array(itertools.chain.from_iterable(record[:width] for record in chunk.values()), pa.large_string())
        chunks.append(pc.utf8_trim_whitespace(flat))
    every = pa.chunked_array(chunks, pa.large_string()).combine_chunks()
    index = np.arange(len(numbers)) * width
    cells = {name: pd.array(every.take(index + position), dtype=_TEXT) for name, position in chosen.items()}
    return Sheet(path, pd.DataFrame(cells, index=numbers), separator, () if has_header else tuple(header))


def _text(path: Path) -> str:
    content = path.read_bytes()
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, no_match_encoding=None)
    if not (encoding := found["encoding"]):
        raise UserError(f"{path} is neither Parquet nor text in a known encoding. Save it as CSV in UTF-8.")
    if encoding == "Windows-1252":
        log.warning(f"{path} is not UTF-8, and is read as {encoding}. If names look wrong, save it as UTF-8.")
    return content.decode(encoding)


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def _find_header(lines: list[str], needed: Sequence[str]) -> tuple[str, int, bool]:
    """Find the separator and the line with most of the needed names. Also say whether that line has them all."""

    def likelihood(separator: str, above: int) -> tuple[int, bool, int, int]:
        try:
            record = next(csv.reader(lines[above:], delimiter=separator, skipinitialspace=True), [])
        except csv.Error:
            record = []
        names = set(map(_tidy, record)) - {""}
        found = len(sought.intersection(map(str.casefold, names)))
        return found, len(names) > 1, -above if found else 0, len(names)  # a title has a single cell

    sought = set(map(str.casefold, needed))
    candidates = [(separator, above) for above in range(len(lines)) for separator in _SEPARATORS]
    best = max(candidates, key=lambda candidate: likelihood(*candidate), default=(",", 0))
    return *best, likelihood(*best)[0] == len(sought)


def _lines(text: str) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8")  # StringIO takes four bytes a character


def _records(path: Path, text: str, separator: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line on which it starts. Quoting is strict, since a stray quote can swallow rows."""
    is_plain = separator == "\t" and _quotes_are_text(text, above)
    if not is_plain:
        text = re.sub(rf'" +(?=[{separator}\r\n]|$)', '"', text)
    lines = itertools.islice(_lines(text.rstrip("\r\n")), above, None)
    quote = None if is_plain else '"'
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    row = above + 1
    try:
        for record in reader:
            yield row, record
            row = above + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f'{path}, row {row}: {error}. Close the quote, and write one inside a cell as "".') from error


def _quotes_are_text(text: str, above: int) -> bool:
    """Whether a TSV file has no quoting: every line has the same tabs, and some cell only begins with a quote."""
    tabs = (line.count("\t") for line in itertools.islice(_lines(text), above, None) if line.strip())
    return '"' in text and bool(_HALF_QUOTED.search(text)) and len(set(tabs)) == 1


def _rows(
    path: Path, header: list[str], records: Iterator[tuple[int, list[str]]], keeps_empty: bool
) -> Iterator[tuple[int, list[str]]]:
    """The records, each checked to have its cells under the header's names."""
    width = max(position for position, name in enumerate(header) if name) + 1
    unnamed = [position for position in range(1, width) if not header[position]]
    for row, record in records:
        if not "".join(record).strip():
            if keeps_empty and max(len(record), 1) >= width:
                yield row, [""] * width
            continue
        if len(record) < width:
            raise UserError(
                f"{path}, row {row} ends before column {header[len(record)]!r}. "
                "Give it a cell, even an empty one, for each column, or remove it."
            )
        for position in (*unnamed, *range(width, len(record))):
            if record[position].strip():
                raise UserError(
                    f"{path}, row {row}, column {position + 1}: {record[position][:60]!r} is under no name. "
                    "Name the column, or put quotes around the cell that holds a separator."
                )
        if record[0].strip() == header[0] and [cell.strip() for cell in record[:width]] == header[:width]:
            raise UserError(f"{path}, row {row} repeats the header. Remove it.")
        yield row, record
