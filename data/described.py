"""Generated arguments for a model that gives its own loss, side by side in one tensor as `Signature` reads them."""

from collections.abc import Sequence

import torch

from lockstep.data.dataset import DataSet, Split
from lockstep.parity.inputs import Input, generate


def described(inputs: Sequence[Input], seed: int, size: int, test_size: int) -> DataSet:
    arguments = generate(inputs, size + test_size, seed)
    rows = torch.cat([each.reshape(len(each), -1).float() for each in arguments], dim=1)
    if len(arguments) == 1:
        rows = rows.view(arguments[0].shape) if arguments[0].ndim > 1 else rows
    train, test = (Split(part, torch.zeros(len(part))) for part in rows.split([size, test_size]))
    return DataSet(train, test, classes=())
