"""Files of text or of token ids, read and encoded a piece at a time into the cache.

A text's documents are whole files, or the rows of JSON Lines and Parquet files. A text that is encoded already is a
.npy array of ids, or a .bin of little-endian ids, as nanoGPT or llm.c writes.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from lockstep.core.errors import UserError, some
from lockstep.data.cache import remembered
from lockstep.data.dataset import DataSet
from lockstep.data.images import walk
from lockstep.data.splitting import check_repeats, hash_of
from lockstep.data.tokens import TextSplitting, Tokens, as_data_set
from lockstep.data.vocabulary import Vocabulary, code_points

log = logging.getLogger("lockstep.data")

_OVERLAP = 2**10  # characters of its neighbours that a tokenizer sees with a piece
_PIECES_AT_ONCE = 16  # whole ones, which a tokenizer spreads over the cores
_CODE_POINTS = 0x110000
_SLOW_BYTES = 2**25
_TELLING = 32  # characters. A shorter document may recur by chance
PIECE = 2**16  # characters that are encoded at once
_ROWS_AT_ONCE = 1024
_AS_TEXT = "To train on the file as it stands, add data.field=null."

Document = Iterable[str]  # its text, in pieces
MOST_IDS = 2**24  # far above any tokenizer's, so that bytes of another type show as such
_IDS_AT_ONCE = 2**22  # ids
_HEADER_BYTES = 1024  # of llm.c. It begins with three int32: a magic number, a version and the number of ids
_DTYPE_OF_MAGIC = {20240520: "uint16", 20240801: "uint32"}


@dataclass(frozen=True)
class Reading:
    """How the files are read. conf/data/text.yaml has the meanings."""

    field: str | None = "text"
    has_headers: bool = True  # whether a .bin file may begin with llm.c's
    drops_copies: bool = False


@dataclass(frozen=True)
class _Source:
    """The documents under a path, but for those at the positions that are `dropped`."""

    path: Path
    files: Sequence[Path]
    field: str | None
    dropped: frozenset[int] = frozenset()

    def documents(self, row_end: str = "") -> Iterator[Document]:
        found = documents(self.files, self.field, row_end)
        return (document for position, document in enumerate(found) if position not in self.dropped)

    def cache_key(self, name: str, rules: object = None) -> tuple[str, str]:
        """The name and the version of something that follows from the documents by these `rules`."""
        stats = [(file.resolve(), file.stat()) for file in self.files]
        stamps = [(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]
        version = hashlib.sha256(ascii([stamps, sorted(self.dropped), rules]).encode()).hexdigest()[:16]
        return f"{name} of {self.field} in {self.path.resolve()}", version


def holds_ids(path: Path) -> bool:
    return is_ids(_files(path)[0])


def text_data(
    path: Path,
    test_path: Path | None,
    root: Path,
    splitting: TextSplitting,
    vocabulary: Vocabulary | None,
    dtype: str = "uint16",
    reading: Reading = Reading(),
) -> DataSet:
    """Encode a text, or read its ids. Without a `vocabulary`, its characters or its largest id make one.

    `dtype` is that of the ids in a .bin file.
    """
    sources = [_Source(each, _files(each), reading.field) for each in (path, test_path) if each]
    files = [file for source in sources for file in source.files]
    if len(set(map(is_ids, files))) > 1:
        ids = next(filter(is_ids, files))
        text = next(itertools.filterfalse(is_ids, files))
        raise UserError(f"{ids} holds token ids, and {text} does not. Give only text, or only .bin and .npy files.")
    if is_ids(files[0]):
        tokens = [_ids(source, root, dtype, reading.has_headers) for source in sources]
        largest = max(each.largest for each in tokens)
        vocabulary = vocabulary or Vocabulary(largest + 1)
        if largest >= vocabulary.size:
            raise UserError(
                f"The data has the id {largest:,}, and the vocabulary is {vocabulary}. "
                "Check data.tokenizer and, for a .bin file, data.dtype."
            )
    elif vocabulary and not (vocabulary.characters or vocabulary.tokenizer):
        raise UserError(f"The model was trained on ids without a tokenizer, so it cannot read {path}. Give it ids.")
    else:
        vocabulary = vocabulary or _characters(sources, root)
        sources = _without_copies(sources, root) if reading.drops_copies else sources
        tokens = [_encoded(source, root, vocabulary) for source in sources]
    return as_data_set(tokens[0], tokens[1] if test_path else None, vocabulary, splitting)


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"There is no {path}. Give a text file, a folder of them, or a .bin or .npy of token ids.")
    files = [path / name for name in walk(str(path))] if path.is_dir() else [path]
    try:
        empty = not sum(file.stat().st_size for file in files)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if empty:
        raise UserError(f"{path} is empty. Give it some text.")
    return files


def _ids(source: _Source, root: Path, dtype: str, has_headers: bool) -> Tokens:
    chunks = (chunk for file in source.files for chunk in id_chunks(file, dtype, has_headers))
    limit = max(id_limit(file, dtype, has_headers) for file in source.files)
    return Tokens.cached(root, *source.cache_key(f"{dtype} ids", has_headers), limit, chunks)


def _characters(sources: Sequence[_Source], root: Path) -> Vocabulary:
    def distinct(source: _Source) -> np.ndarray:
        seen = np.zeros(_CODE_POINTS, bool)
        for piece in itertools.chain.from_iterable(source.documents("\n")):
            seen[code_points(piece)] = True
        return seen.nonzero()[0]

    each = [remembered(root, *source.cache_key("alphabet"), partial(distinct, source)) for source in sources]
    if not len(each[0]):
        raise UserError(f"{sources[0].path} is empty. Give it some text.")
    found = np.unique(np.concatenate(each)).tolist()
    return Vocabulary(len(found), "".join(map(chr, found)))


def _without_copies(sources: Sequence[_Source], root: Path) -> list[_Source]:
    """Keep only the first copy of each training document, and no test document that is one of those."""
    train, *tests = sources
    hashes = _hashes(train, root)
    is_copy = hashes > 0
    is_copy[np.unique(hashes, return_index=True)[1]] = False
    if is_copy.any():
        log.info(f"           {is_copy.sum():,} documents are copies, and are left out (unless data.duplicates=ignore)")
    dropped = [is_copy]
    for tested in (_hashes(test, root) for test in tests):
        dropped.append((tested > 0) & np.isin(tested, hashes))
        check_repeats(dropped[-1].sum(), len(tested), "test documents are also in the training text")
    return [replace(s, dropped=frozenset(np.flatnonzero(of).tolist())) for s, of in zip(sources, dropped, strict=True)]


def _hashes(source: _Source, root: Path) -> np.ndarray:
    """One for each document, or 0 for a short one."""

    def of_document(document: Document) -> int:
        rest = iter(document)
        first = next(rest, "")
        return hash_of(map(str.encode, itertools.chain([first], rest))) if len(first) >= _TELLING else 0

    return remembered(
        root, *source.cache_key("hashes"), lambda: np.fromiter(map(of_document, source.documents()), np.uint64)
    )


def _encoded(source: _Source, root: Path, vocabulary: Vocabulary) -> Tokens:
    def chunks() -> Iterator[np.ndarray]:
        if sum(file.stat().st_size for file in source.files) > _SLOW_BYTES:
            log.info(f"Encoding {source.path}. Later runs will find it in {root}")
        if vocabulary.tokenizer:
            yield from _tokenized(vocabulary, source.documents())
        else:
            yield from map(vocabulary.encode, itertools.chain.from_iterable(source.documents("\n")))

    rules = vocabulary.characters or [vocabulary.loaded.backend_tokenizer.to_str(), vocabulary.end, [*vocabulary.start]]
    return Tokens.cached(
        root, *source.cache_key(vocabulary.tokenizer or "characters", rules), vocabulary.size, chunks()
    )


def _tokenized(vocabulary: Vocabulary, texts: Iterable[Document]) -> Iterator[np.ndarray]:
    """The tokens of whole documents. Each piece is encoded amid its neighbours, and keeps those that begin in it."""
    between: list[int] = []
    for batch in _batches(piece for document in texts for piece in _amid_neighbours(document)):
        encoded = vocabulary.loaded(list(map("".join, batch)), add_special_tokens=False, verbose=False).encodings
        for (before, piece, after), encoding in zip(batch, encoded, strict=True):
            if not before:
                yield np.array([*between, *vocabulary.start], np.int64)
                between = [] if vocabulary.end is None else [vocabulary.end]
            begins = np.array([begin for begin, _ in encoding.offsets]) - len(before)
            own = (begins >= 0) & ((begins < len(piece)) | (not after))
            yield np.array(encoding.ids, np.int64)[own]


def _amid_neighbours(document: Document) -> Iterator[tuple[str, str, str]]:
    """Each piece, with some text before and after it. An empty document has one piece."""
    rest = iter(document)
    padded = itertools.pairwise(itertools.pairwise(itertools.chain(["", next(rest, "")], rest, [""])))
    return ((before[-_OVERLAP:], piece, after[:_OVERLAP]) for (before, piece), (_, after) in padded)


def _batches(pieces: Iterable[tuple[str, str, str]]) -> Iterator[list[tuple[str, str, str]]]:
    batch = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece[1])
        if characters >= _PIECES_AT_ONCE * PIECE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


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
