"""Whether a built-in language model's head is quantised by default."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lockstep.experiments.schema import Config
from lockstep.experiments.schema.model import Gpt, Hf
from lockstep.experiments.schema.precision import Quantized
from lockstep.modules.spec import ModelSpec
from lockstep.precision.policy import Precision

_LEAST_COVERAGE = 0.7


def sparing_the_head(precision: Precision, config: Config, spec: ModelSpec) -> Precision:
    """Leave the head unquantised, as the published recipes do, unless it has 30% of the matmul weights."""
    chosen = config.precision
    if not (isinstance(config.model, Gpt | Hf) and isinstance(chosen, Quantized) and chosen.include is None):
        return precision
    if isinstance(config.model, Hf):
        spec = replace(spec, arguments=spec.arguments | {"pretrained": False})
    with torch.device("meta"):
        model: Any = spec()
    head = model.head if isinstance(config.model, Gpt) else model.get_output_embeddings()
    sizes = {
        name: sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim > 1)
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding)
    }
    for name, module in model.named_modules():
        if module is head and 1 - sizes[name] / sum(sizes.values()) > _LEAST_COVERAGE:
            return replace(precision, exclude=(*precision.exclude, name))
    return precision
