"""Texts that each have a label, as a sequence classifier takes them."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet, Split
from lockstep.data.vocabulary import Vocabulary

log = logging.getLogger("lockstep.data")

_AT_ONCE = 1024


class Sentences:
    """Encodes texts, or pairs of them, with the tokenizer's special tokens, cut or padded to one length."""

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

    def encode_one(self, texts: Mapping[str, str]) -> dict[str, Tensor]:
        return {name: rows[0] for name, rows in self.encode([[text] for text in texts.values()]).items()}

    def data_set(self, texts: Mapping[str, Sequence[str]], labels: Tensor, samples: Mapping[str, Tensor]) -> DataSet:
        """Encode a table's text columns. `samples` has each split's rows. The caller adds the classes."""
        inputs = self.encode(list(texts.values()))
        self.tell_cuts()
        splits = {name: Split(*Split(inputs, labels).take(rows)) for name, rows in samples.items()}
        return DataSet(
            splits["train"],
            splits["test"],
            classes=(),
            val=splits.get("val"),
            digest=hashlib.sha256(inputs["input_ids"].numpy().data).digest(),
            keeps_dtypes=True,
            vocabulary=self.vocabulary,
            largest_id=int(inputs["input_ids"].max()),
            text_columns=tuple(texts),
        )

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
