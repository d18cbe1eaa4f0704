"""A user's data, models and metrics for the tests of fine-tuning."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def rare(train, classes=3, values=False):
    """Noisy labels, of which the last class has few."""
    generator = torch.Generator().manual_seed(int(train))
    inputs = torch.randn(53 if train else 41, 6, generator=generator)
    scores = inputs[:, :classes] + torch.randn(len(inputs), classes, generator=generator)
    scores[:, -1] -= 1
    return TensorDataset(inputs, 50 + 7 * scores[:, 0] if values else scores.argmax(1))


class Net(nn.Module):
    def __init__(self, num_classes, width=8):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.BatchNorm1d(width, affine=False))
        self.body = nn.Linear(width, width)
        self.head = nn.Linear(width, num_classes)

    def forward(self, x):
        return self.head(self.body(self.stem(x).tanh()).tanh())


class FreezesItself(Net):
    def __init__(self, num_classes, freeze=False):
        super().__init__(num_classes)
        self.body.requires_grad_(not freeze)


class Counts(Net):
    """vmap cannot take it, so its members take turns."""

    passes = 0

    def forward(self, x):
        self.passes += self.training
        return super().forward(x)


def worst_error(answers, targets, scale=1.0):
    return scale * (answers - targets).abs().max()


def several_numbers(answers, targets):
    return answers.mean(0)
