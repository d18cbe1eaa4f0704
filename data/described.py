"""Generated arguments for a model that gives its own loss."""

from collections.abc import Sequence

import torch

from lockstep.core.trees import select
from lockstep.data.dataset import DataSet, Split
from lockstep.data.generated import Input, generate


def described(inputs: Sequence[Input], seed: int, size: int, test_size: int) -> DataSet:
    arguments = generate(inputs, size + test_size, seed)
    train = Split(select(arguments, slice(size)), torch.zeros(size))
    test = Split(select(arguments, slice(size, None)), torch.zeros(test_size))
    return DataSet(train, test, classes=(), keeps_dtypes=True)
