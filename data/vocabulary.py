"""From texts to token ids, which stand for characters, a tokenizer's tokens, or nothing that we know of."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.hub import import_transformers, loading

log = logging.getLogger("lockstep.data")

_AT_ONCE = 1024


@dataclass(frozen=True)
class Vocabulary:
    """As it stands in data.json. Without characters or a tokenizer, a text is ids with spaces between them."""

    size: int
    characters: str | None = None  # in the order of their ids
    tokenizer: str | None = None  # its name or its folder
    start: Sequence[int] = ()  # the special tokens that begin a document or a prompt

    @classmethod
    def of_tokenizer(cls, name: str) -> "Vocabulary":
        return cls(max(load_tokenizer(name).get_vocab().values()) + 1, tokenizer=name)

    def with_start(self) -> "Vocabulary":
        """With the special tokens that the tokenizer puts before a text, such as Llama's <s>."""
        encoded = self.loaded("a", return_special_tokens_mask=True)
        added = encoded["special_tokens_mask"]
        return replace(self, start=encoded["input_ids"][: added.index(0)] if 0 in added else ())

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key != "start"}

    @property
    def end(self) -> int | None:
        """The token that ends a document."""
        return self.loaded.eos_token_id if self.tokenizer else None

    @cached_property
    def loaded(self) -> Any:
        """The tokenizer itself."""
        assert self.tokenizer
        return load_tokenizer(self.tokenizer)

    @cached_property
    def _ids_by_code_point(self) -> np.ndarray:
        ids = np.full(0x110000, -1, np.int32)
        ids[code_points(self.characters or "")] = np.arange(self.size)
        return ids

    def encode(self, text: str) -> np.ndarray:
        if self.tokenizer:
            return np.array(self.loaded(text, add_special_tokens=False, verbose=False)["input_ids"], np.int64)
        if self.characters:
            ids = self._ids_by_code_point[code_points(text)]
            if (ids < 0).any():
                unknown = text[int(ids.argmin())]
                raise UserError(f"The model's training text has no {unknown!r}, so it has no id. Replace it.")
            return ids
        if wrong := [word for word in text.split() if not word.isdecimal() or int(word) >= self.size]:
            raise UserError(
                f"This run knows its tokens only as ids from 0 to {self.size - 1}, and {wrong[0]!r} is none. "
                "Give ids, with spaces between them."
            )
        return np.array([int(word) for word in text.split()], np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer:
            return self.loaded.decode(list(ids))
        return "".join(self.characters[each] for each in ids) if self.characters else " ".join(map(str, ids))

    def __str__(self) -> str:
        kind = "characters" if self.characters else f"tokens of {self.tokenizer}" if self.tokenizer else "ids"
        return f"{self.size:,} {kind}"


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def load_tokenizer(name: str) -> Any:
    transformers = import_transformers("A tokenizer")
    with loading(f"the tokenizer of {name}", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # From a folder that has only a model's config, transformers makes a tokenizer that knows no text.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1 or not tokenizer.is_fast:
        raise UserError(f"{name} has no tokenizer. Name one with data.tokenizer, or set data.tokenizer=characters.")
    return tokenizer


class Sentences:
    """Encodes texts or pairs as a sequence classifier takes them: with special tokens, cut or padded to one length."""

    def __init__(self, tokenizer: str, length: int) -> None:
        self._tokenizer = tokenizer
        self._length = length
        self._cut = 0

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of_tokenizer(self._tokenizer)

    def encode(self, columns: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """`columns` holds the texts and, for pairs, the second texts."""
        tokenizer = self.vocabulary.loaded
        if tokenizer.pad_token is None:
            if tokenizer.eos_token is None:
                raise UserError(f"The tokenizer of {self._tokenizer} has no token to pad with. Give it a pad_token.")
            tokenizer.pad_token = tokenizer.eos_token
        parts = []
        for start in range(0, len(columns[0]), _AT_ONCE):
            texts = [list(column[start : start + _AT_ONCE]) for column in columns]
            self._cut += sum(len(ids) > self._length for ids in tokenizer(*texts, verbose=False)["input_ids"])
            options = {"padding": "max_length", "padding_side": "right", "truncation": True, "return_tensors": "pt"}
            parts.append(tokenizer(*texts, max_length=self._length, **options))
        if parts[0]["input_ids"].shape[1] != self._length:
            raise UserError(f"model.max_length={self._length} leaves no room for the special tokens. Raise it.")
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def tell_cuts(self) -> None:
        if self._cut:
            log.warning(f"Texts that are longer than model.max_length={self._length} tokens are cut: {self._cut:,}.")


def named_texts(inputs: Any) -> dict[str, str]:
    """A sample's inputs by name if they are a text or two, and otherwise nothing."""
    if isinstance(inputs, str):
        return {"text": inputs}
    if isinstance(inputs, tuple | list):
        inputs = {f"text_{number}": each for number, each in enumerate(inputs[:3])}
    fits = isinstance(inputs, Mapping) and len(inputs) <= 2 and all(isinstance(each, str) for each in inputs.values())
    return dict(inputs) if fits else {}
