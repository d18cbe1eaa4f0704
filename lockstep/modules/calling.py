"""How a model is given a batch's inputs, and which of its outputs counts.

Workers import this under Python 3.8 and torch 2.0.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lockstep.core.errors import UserError


@dataclasses.dataclass(frozen=True)
class Signature:
    """How to call a model: how its inputs are passed, and which of its outputs goes to the loss."""

    passing: str = "whole"  # the inputs as one argument, or their entries `by_position` or `by_name`
    output: int | str | None = None  # the user's choice among several outputs
    usual_output: str = "logits"  # the name that counts without a choice

    @classmethod
    def of(
        cls, model: nn.Module, inputs: Any, output: int | str | None = None, usual_output: str = "logits"
    ) -> Signature:
        """Unpack a dict or a tuple if `forward` has arguments for its entries."""
        passing = "whole"
        if isinstance(inputs, Mapping) and _accepts(model, **inputs):
            passing = "by_name"
        elif isinstance(inputs, Mapping):
            passing = "by_position" if len(inputs) == 1 and not _accepts(model, batch=None) else "whole"
        elif isinstance(inputs, (tuple, list)) and _accepts(model, *inputs):
            passing = "by_position"
        return cls(passing, output, usual_output)

    def outputs(self, model: Any, inputs: Any) -> Any:
        if self.passing == "by_name":
            return model(**inputs)
        if self.passing == "by_position":
            return model(*(inputs.values() if isinstance(inputs, Mapping) else inputs))
        return model(inputs)

    def call(self, model: Any, inputs: Any) -> Tensor:
        return self.pick(self.outputs(model, inputs))

    def pick(self, outputs: Any) -> Tensor:
        """Take the output that counts. A lone tensor always does: many models give further ones only in training."""
        if isinstance(outputs, Tensor):
            return outputs
        offered = entries(outputs)
        choice = self.choice(outputs)
        if isinstance(offered.get(choice), Tensor):
            return offered[choice]
        tensors = [key for key, value in offered.items() if isinstance(value, Tensor)]
        fix = f"Choose one of {tensors} with model.output" if tensors else "It must return a tensor"
        raise UserError(f"The model returns a {type(outputs).__name__}, which has no tensor at {choice!r}. {fix}.")

    def choice(self, outputs: Any) -> int | str | None:
        """Without the user's choice, the output of the usual name counts, or else the last of a tuple."""
        if self.output is None and self.usual_output in entries(outputs):
            return self.usual_output
        if self.output in (None, -1) and isinstance(outputs, (tuple, list)):
            return len(outputs) - 1
        return self.output


def entries(outputs: Any) -> dict[Any, Any]:
    """Index a model's several outputs by position, by name or, for a named tuple, by both."""
    if isinstance(outputs, Mapping):
        return dict(outputs)
    if isinstance(outputs, (tuple, list)):
        return {
            **dict(enumerate(outputs)),
            **{name: getattr(outputs, name) for name in getattr(outputs, "_fields", ())},
        }
    return dict(vars(outputs)) if dataclasses.is_dataclass(outputs) else {}


def _accepts(model: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # TorchScript shows no signature
        pass
    return True
