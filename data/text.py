"""Files of text or of token ids, encoded a piece at a time into the cache."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from lockstep.core.errors import UserError
from lockstep.data.cache import remembered
from lockstep.data.dataset import DataSet
from lockstep.data.documents import PIECE, Document, documents, id_chunks, id_limit, is_ids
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
