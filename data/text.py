"""Files of text or of token ids, encoded a piece at a time into the cache."""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.data.images import walk
from lockstep.data.token_ids import id_chunks, id_limit, is_ids
from lockstep.data.tokens import TextSplitting, Tokens, as_data_set
from lockstep.data.vocabulary import Vocabulary, code_points

log = logging.getLogger("lockstep.data")

_PIECE = 2**16  # characters that are encoded at once
_OVERLAP = 2**10  # characters of its neighbours that a tokenizer sees with a piece
_PIECES_AT_ONCE = 16  # which a tokenizer spreads over the cores
_CODE_POINTS = 0x110000
_SLOW_BYTES = 2**25


def holds_ids(path: Path) -> bool:
    return is_ids(_files(path)[0])


def text_data(
    path: Path,
    test_path: Path | None,
    root: Path,
    splitting: TextSplitting,
    vocabulary: Vocabulary | None,
    dtype: str = "uint16",
) -> DataSet:
    """Encode a text, or read its ids. Without a `vocabulary`, its characters or its largest id make one.

    `dtype` is that of the ids in a .bin file.
    """
    sources = {each: _files(each) for each in (path, test_path) if each}
    files = [file for found in sources.values() for file in found]
    if len(set(map(is_ids, files))) > 1:
        ids = next(filter(is_ids, files))
        text = next(itertools.filterfalse(is_ids, files))
        raise UserError(f"{ids} holds token ids, and {text} does not. Give only text, or only .bin and .npy files.")
    if is_ids(files[0]):
        tokens = {each: _ids(each, found, root, dtype) for each, found in sources.items()}
        largest = max(each.largest for each in tokens.values())
        vocabulary = vocabulary or Vocabulary(largest + 1)
        if largest >= vocabulary.size:
            raise UserError(
                f"The data has the id {largest:,}, and the vocabulary is {vocabulary}. "
                "Check data.tokenizer and, for a .bin file, data.dtype."
            )
    elif vocabulary and not (vocabulary.characters or vocabulary.tokenizer):
        raise UserError(f"The model was trained on ids without a tokenizer, so it cannot read {path}. Give it ids.")
    else:
        vocabulary = vocabulary or _characters(str(path.resolve()), files, root)
        tokens = {each: _encoded(each, found, root, vocabulary) for each, found in sources.items()}
    return as_data_set(tokens[path], tokens[test_path] if test_path else None, vocabulary, splitting)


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


def _version(files: Sequence[Path]) -> str:
    stats = [(file.resolve(), file.stat()) for file in files]
    described = [(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:16]


def _ids(path: Path, files: Sequence[Path], root: Path, dtype: str) -> Tokens:
    chunks = (chunk for file in files for chunk in id_chunks(file, dtype))
    limit = max(id_limit(file, dtype) for file in files)
    return Tokens.cached(root, f"{dtype} ids of {path.resolve()}", _version(files), limit, chunks)


def _characters(source: str, files: Sequence[Path], root: Path) -> Vocabulary:
    def distinct() -> Iterator[np.ndarray]:
        seen = np.zeros(_CODE_POINTS, bool)
        for file in files:
            for piece in pieces(file):
                seen[code_points(piece)] = True
        yield seen.nonzero()[0]

    found = Tokens.cached(root, f"characters of {source}", _version(files), _CODE_POINTS, distinct())
    if not len(found):
        raise UserError(f"{source} is empty. Give it some text.")
    return Vocabulary(len(found), "".join(map(chr, found.read(0, len(found)).tolist())))


def _encoded(path: Path, files: Sequence[Path], root: Path, vocabulary: Vocabulary) -> Tokens:
    def chunks() -> Iterator[np.ndarray]:
        if sum(file.stat().st_size for file in files) > _SLOW_BYTES:
            log.info(f"Encoding {path}. Later runs will find it in {root}")
        for number, file in enumerate(files):
            if not vocabulary.tokenizer:
                yield from map(vocabulary.encode, pieces(file))
                continue
            if number and vocabulary.loaded.eos_token_id is not None:
                yield np.array([vocabulary.loaded.eos_token_id])
            yield from _tokenized(vocabulary.loaded, pieces(file))

    source = f"{vocabulary.tokenizer or 'characters'} for {path.resolve()}"
    rules = vocabulary.characters or [vocabulary.loaded.backend_tokenizer.to_str(), vocabulary.loaded.eos_token_id]
    encoding = hashlib.sha256(ascii(rules).encode()).hexdigest()[:16]
    return Tokens.cached(root, source, _version(files) + encoding, vocabulary.size, chunks())


def pieces(file: Path) -> Iterator[str]:
    """A file's text, in which every line ends with a line feed alone."""
    try:
        with file.open(encoding="utf-8-sig") as text:
            for piece in iter(partial(text.read, _PIECE), ""):
                if "\0" in piece:
                    raise UnicodeError("it has a zero byte")
                yield piece
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise UserError(f"{file} is not UTF-8 text ({cause}). Save it as UTF-8, or move it away.") from error
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error


def _tokenized(tokenizer: Any, text: Iterator[str]) -> Iterator[np.ndarray]:
    """The tokens of the whole text. Each piece is encoded amid its neighbours, and keeps those that begin in it."""
    padded = itertools.pairwise(itertools.pairwise(itertools.chain([""], text, [""])))
    amid = ((before[-_OVERLAP:], piece, after[:_OVERLAP]) for (before, piece), (_, after) in padded)
    while batch := list(itertools.islice(amid, _PIECES_AT_ONCE)):
        encoded = tokenizer(list(map("".join, batch)), add_special_tokens=False, verbose=False).encodings
        for (before, piece, after), encoding in zip(batch, encoded, strict=True):
            begins = np.array([begin for begin, _ in encoding.offsets]) - len(before)
            own = (begins >= 0) & ((begins < len(piece)) | (not after))
            yield np.array(encoding.ids, np.int64)[own]
