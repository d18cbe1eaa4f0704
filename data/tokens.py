"""A long run of token ids in a file, and the windows of it that are the samples."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lockstep.core.batch import IGNORED
from lockstep.core.containers import upload
from lockstep.core.errors import UserError
from lockstep.data.cache import CacheFile, cached
from lockstep.data.dataset import DataSet, Split
from lockstep.data.splitting import ANYWAY
from lockstep.data.vocabulary import Vocabulary

_TEST_FRACTION = 0.1
_MOST_TEST_TOKENS = 2**20  # by default, since every evaluation scores them all
_PASSAGES = 8  # of a held-out text, which are looked for in the training text
_PASSAGE = 100  # tokens
_SEARCHED, _SEARCHED_AT_ONCE = 2**26, 2**20  # tokens
_MOST_COPIES = 8  # a passage that recurs more often is a pattern of the text, which is there to be learnt


@dataclass(frozen=True)
class Tokens:
    """A cached file of ids, followed by the largest of them."""

    file: CacheFile
    dtype: np.dtype

    @classmethod
    def cached(cls, root: Path, source: str, version: str, limit: int, chunks: Iterable[np.ndarray]) -> "Tokens":
        """Open the cached ids of this version of the source, or write them from `chunks`. All are below `limit`."""
        dtype = np.min_scalar_type(limit - 1)

        def stored() -> Iterator[np.ndarray]:
            largest = 0
            for chunk in chunks:
                largest = max(largest, int(chunk.max(initial=0)))
                yield chunk.astype(dtype)
            yield np.array([largest], dtype)

        return cls(cached(root, source, f"{version}{dtype}", stored()), dtype)

    def __len__(self) -> int:
        return self.file.content_bytes // self.dtype.itemsize - 1

    @property
    def largest(self) -> int:
        return int(self.read(len(self), 1)[0])

    def read(self, start: int, count: int) -> np.ndarray:
        return self.file.fill(np.empty(count, self.dtype), start * self.dtype.itemsize)


@dataclass(frozen=True)
class Windows:
    """Stands in for a tensor [windows, context]. Window k begins at `starts[k]`, and is padded from `stop` on."""

    tokens: Tokens
    starts: range
    stop: int
    context: int
    padding: int
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.context

    def index_select(self, dim: int, index: Tensor, /) -> Tensor:
        windows = np.full((len(index), self.context), self.padding, np.int64)
        for window, number in zip(windows, index.tolist(), strict=True):
            start = self.starts[number]
            count = min(self.context, self.stop - start)
            window[:count] = self.tokens.read(start, count)
        return upload(torch.from_numpy(windows), self.device)

    def to(self, device: torch.device, /) -> "Windows":
        return replace(self, device=device)


@dataclass(frozen=True)
class TextSplitting:
    """How a text is cut into splits and windows. What is held out comes from its end: validation, then test."""

    context: int
    val_fraction: float = 0.0
    test_fraction: float | None = None  # None is a tenth, up to a limit, unless there is a text to test on
    train_tokens: int | None = None  # a budget, which is spread evenly over the training text
    refuses_repeats: bool = False  # of the training text, in what is held out


def as_data_set(
    tokens: Tokens, test_tokens: Tokens | None, vocabulary: Vocabulary, splitting: TextSplitting
) -> DataSet:
    total = len(tokens)
    if test_tokens is not None:
        test_start = total
    elif splitting.test_fraction:
        test_start = total - math.ceil(total * splitting.test_fraction)
    else:
        test_start = total - min(math.ceil(total * _TEST_FRACTION), _MOST_TEST_TOKENS)
    val_start = test_start - math.ceil(test_start * splitting.val_fraction)
    if val_start <= splitting.context:
        raise UserError(
            f"The text has {total:,} tokens, of which {val_start:,} are to train on, and one window of "
            f"data.context={splitting.context} takes {splitting.context + 1}. Give more text, or lower data.context."
        )
    if test_tokens is not None and len(test_tokens) < 2:
        raise UserError("data.test_path has fewer than two tokens, so there is nothing to predict. Give more text.")

    if test_tokens is None:
        test = _predicting(tokens, test_start, total, splitting.context)
    else:
        test = _predicting(test_tokens, 1, len(test_tokens), splitting.context)
    val = _predicting(tokens, val_start, test_start, splitting.context) if splitting.val_fraction else None
    if splitting.refuses_repeats:
        _check_unseen(tokens, min(val_start, _SEARCHED), {"test": test, "validation": val})
    sources = [each for each in (tokens, test_tokens) if each is not None]
    return DataSet(
        _predicting(tokens, 1, val_start, splitting.context, splitting.train_tokens),
        test,
        classes=(),
        val=val,
        digest=b"".join(each.file.digest() for each in sources),
        keeps_dtypes=True,
        vocabulary=vocabulary,
        largest_id=max(each.largest for each in sources),
    )


def _check_unseen(tokens: Tokens, trained: int, held_out: Mapping[str, Split | None]) -> None:
    """Refuse a split of which most passages are among the first `trained` tokens."""
    for name, windows in ((name, split.labels) for name, split in held_out.items() if split):
        if windows.stop - windows.starts.start < _PASSAGE:
            continue
        starts = np.linspace(windows.starts.start, windows.stop - _PASSAGE, _PASSAGES).astype(int).tolist()
        passages = [windows.tokens.read(start, _PASSAGE).astype(tokens.dtype).tobytes() for start in starts]
        counts = np.zeros(_PASSAGES, int)
        for start in range(0, trained, _SEARCHED_AT_ONCE):
            counts += [*map(tokens.read(start, min(_SEARCHED_AT_ONCE, trained - start)).tobytes().count, passages)]
        if 2 * np.count_nonzero((counts > 0) & (counts <= _MOST_COPIES)) > _PASSAGES:
            raise UserError(f"Most passages of the {name} text are also in the training text. Remove them. {ANYWAY}")


def _predicting(tokens: Tokens, start: int, stop: int, context: int, budget: int | None = None) -> Split:
    """The windows whose labels are the tokens from `start` to `stop`, each once. Their inputs begin a token earlier."""
    starts = range(start, stop, context)
    if budget and (count := math.ceil(budget / context)) < len(starts):
        starts = range(start, stop, max(context, (stop - start) // count))[:count]
    earlier = range(starts.start - 1, starts.stop - 1, starts.step)
    return Split(Windows(tokens, earlier, stop - 1, context, 0), Windows(tokens, starts, stop, context, IGNORED))
