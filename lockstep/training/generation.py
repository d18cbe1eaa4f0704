"""Continuing a text, a token at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError
from lockstep.core.trees import from_paths
from lockstep.data.vocabulary import Vocabulary


@dataclass(frozen=True)
class Writer:
    """Continues prompts with a model of the data that `data_info` describes. It sees the last `context` tokens."""

    logits: Callable[[Inputs], Tensor]
    data_info: Mapping[str, Any]
    device: torch.device
    any_length: bool = False  # whether the model takes fewer tokens than it was trained on, which saves padding

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(**self.data_info["vocabulary"])

    def continuation(self, prompt: Sequence[int], count: int, temperature: float, seed: int) -> str:
        """Decoded with the prompt, since a tokenizer may drop the space that a text begins with."""
        whole = self.vocabulary.decode([*prompt, *self._next_ids(prompt, count, temperature, seed)])
        return whole[len(self.vocabulary.decode(prompt)) :]

    @torch.no_grad()
    def _next_ids(self, prompt: Sequence[int], count: int, temperature: float, seed: int) -> list[int]:
        """`count` more ids, or as many as end the document. At temperature 0, each is the likeliest."""
        generator = torch.Generator().manual_seed(seed)
        (context,) = self.data_info["label_shape"]
        ids = list(prompt)
        for _ in range(count):
            seen = ids[-context:]
            inputs = self._inputs(seen, len(seen) if self.any_length else context)
            logits = self.logits(inputs)[0, len(seen) - 1, : self.vocabulary.size].double().cpu()
            if not logits.max().isfinite():
                raise UserError("The model's logits are not finite. Check how its training ended.")
            if temperature:
                probabilities = ((logits - logits.max()) / temperature).softmax(0)
                ids.append(int(torch.multinomial(probabilities, 1, generator=generator)))
            else:
                ids.append(int(logits.argmax()))
            if ids[-1] == self.vocabulary.end:
                return ids[len(prompt) : -1]
        return ids[len(prompt) :]

    def _inputs(self, ids: list[int], length: int) -> Inputs:
        padding = [0] * (length - len(ids))
        paths = [described["path"] for described in self.data_info["inputs"]]
        masks = [path == ["attention_mask"] for path in paths]
        if masks.count(False) > 1:
            raise UserError("To continue a text, a model must take only ids and, if it likes, an attention_mask.")
        rows = [
            torch.tensor([([1] * len(ids) if is_mask else ids) + padding]).to(getattr(torch, described["dtype"]))
            for is_mask, described in zip(masks, self.data_info["inputs"], strict=True)
        ]
        return from_paths(paths, [row.to(self.device) for row in rows])
