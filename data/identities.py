"""Knowing a sample of any form by its contents, although its transforms are random."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from lockstep.data.duplicates import OFTEN, hash_of
from lockstep.data.labels import inputs_and_label


def input_values(sample: Any) -> list[np.ndarray]:
    """All of a sample but a label of one number."""
    inputs, label = inputs_and_label(sample, "A sample")
    return list(values_in(inputs if is_number(label) else sample))


def is_number(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, Tensor | np.ndarray) and value.ndim == 0)


def input_hashes(samples: Iterable[Any]) -> np.ndarray:
    return np.array([hash_of(input_values(sample)) for sample in samples], np.uint64)


def telling_copies(under_one_seed: np.ndarray, as_drawn: np.ndarray) -> np.ndarray:
    """Under one seed, copies get the same transforms. But so do samples that are generated from little else."""
    return as_drawn if OFTEN * len(np.unique(under_one_seed)) <= len(as_drawn) else under_one_seed


def values_in(value: Any) -> Iterator[np.ndarray]:
    """The numbers and texts in a sample, whatever holds them."""
    if isinstance(value, Tensor):
        yield value.detach().cpu().to_dense().real.double().numpy().ravel()
    elif isinstance(value, str | bytes):
        yield np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
    elif isinstance(value, Mapping | list | tuple):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from values_in(entry)
    elif hasattr(value, "to_dict"):  # as a graph of PyTorch Geometric has
        yield from values_in(value.to_dict())
    elif (array := np.asarray(value)).dtype.kind in "biuf":
        yield array.ravel()
    elif hasattr(value, "__dict__"):
        yield from values_in(vars(value))
