"""Running statistics, modes, buffers, and whatever else a model remembers between steps."""

import random
from functools import partial

import numpy as np
import torch
from torch import nn

from tests.conformance.case import CLASSES, WIDTH, Case, image


def normalised(norm, **options):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect", bias=False),
        norm(**options),
        nn.SiLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(36, CLASSES),
    )


class Backboned(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.5))
        self.head = nn.Linear(8, CLASSES)

    def forward(self, x):
        return self.head(self.backbone(x))


def frozen_backbone():
    model = Backboned()
    model.backbone.requires_grad_(False).eval()
    return model


class OverridesTrain(Backboned):
    """Trains its backbone's weights with fixed statistics. Like many such overrides, it returns nothing."""

    def train(self, mode=True):
        super().train(mode)
        self.backbone.eval()


class WithHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, CLASSES)


class AssignedBuffer(WithHead):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.centre = 0.7 * self.centre + 0.3 * x.mean(0)
            self.steps += 1
        return self.head(x - self.centre) * (1 + self.steps / 10)


class BufferStartsAsNone(WithHead):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, x):
        if self.training:
            self.centre = x.mean(0) if self.centre is None else 0.7 * self.centre + 0.3 * x.mean(0)
        return self.head(x if self.centre is None else x - self.centre)


class GrowingBuffer(WithHead):
    def __init__(self):
        super().__init__()
        self.register_buffer("biases", torch.zeros(1, CLASSES))

    def forward(self, x):
        if self.training:
            self.biases = torch.cat([self.biases, self.head.bias.detach()[None]])
        return self.head(x) + self.biases.mean(0)


class CachedTable(WithHead):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(x.shape[1]).cos()
        return self.head(x + self.table)


class CachedFromABuffer(WithHead):
    """Every member has a table of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.ones(WIDTH))
        self.table = None

    def forward(self, x):
        if self.table is None:
            self.table = self.frequencies.cos()
        return self.head(x + self.table)


class ScaledOnce(WithHead):
    """Its flag looks like a cache, but the first pass does more than set it."""

    is_scaled = False

    def forward(self, x):
        first = self.training and not self.is_scaled
        self.is_scaled |= self.training
        return self.head(x) * (2 if first else 1)


class Queue(WithHead):
    """A ring of recent means, with a pointer as MoCo keeps it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.randn(3, WIDTH))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        logits = self.head(x - self.queue.mean(0))
        if self.training:
            self.queue[int(self.pointer)] = x.mean(0)
            self.pointer[0] = (int(self.pointer) + 1) % len(self.queue)
        return logits


class MeanTeacher(WithHead):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(WIDTH, CLASSES).requires_grad_(False)

    def forward(self, x):
        if self.training:
            for slow, fast in zip(self.teacher.parameters(), self.head.parameters(), strict=True):
                slow.data.mul_(0.8).add_(fast.data, alpha=0.2)
        return self.head(x) + self.teacher(x)


class Annealed(WithHead):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        if self.training:
            self.steps += 1
        return self.head(x) * min(1.0, self.steps / 5)


class Schedule:
    temperature = 2.0


class WithExtraState(WithHead):
    def __init__(self):
        super().__init__()
        self.schedule = Schedule()

    def forward(self, x):
        if self.training:
            self.schedule.temperature *= 0.8
        return self.head(x) / self.schedule.temperature

    def get_extra_state(self):
        return {"temperature": self.schedule.temperature}

    def set_extra_state(self, state):
        self.schedule.temperature = state["temperature"]


class WithAHelper(WithHead):
    def __init__(self):
        super().__init__()
        self.schedule = Schedule()

    forward = WithExtraState.forward


class RandomFeatures(WithHead):
    def __init__(self):
        super().__init__()
        self.projection = torch.randn(WIDTH, WIDTH)

    def forward(self, x):
        return self.head((x @ self.projection).cos())


class RandomWiring(WithHead):
    def __init__(self):
        super().__init__()
        self.order = np.random.permutation(WIDTH)
        self.gain = random.uniform(0.5, 1.5)

    def forward(self, x):
        return self.head(x[:, self.order] * self.gain)


class OwnGenerator(WithHead):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        return self.head(x + torch.randn(WIDTH, generator=self.generator) if self.training else x)


class OwnNumpyGenerator(WithHead):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(1)

    def forward(self, x):
        return self.head(x * self.generator.uniform(0.5, 1.5) if self.training else x)


class RemembersATensor(WithHead):
    """Keeps a tensor that is part of the graph until the next pass, which detaches it."""

    def __init__(self):
        super().__init__()
        self.previous = None

    def forward(self, x):
        offset = 0 if self.previous is None else self.previous.detach()
        if self.training:
            self.previous = self.head.weight.sum(1)
        return self.head(x) + offset


class SparseGraph(WithHead):
    def __init__(self):
        super().__init__()
        self.register_buffer("adjacency", (torch.rand(WIDTH, WIDTH) < 0.5).float().to_sparse())

    def forward(self, x):
        return self.head(torch.sparse.mm(self.adjacency, x.T).T)


CASES = {
    "batch_norm": Case(partial(normalised, nn.BatchNorm2d, num_features=4), image, by_rank=True),
    "cumulative_batch_norm": Case(
        partial(normalised, nn.BatchNorm2d, num_features=4, momentum=None),
        image,
        by_rank=True,
        in_turn="a tensor's value",
    ),
    "instance_norm": Case(
        partial(normalised, nn.InstanceNorm2d, num_features=4, affine=True, track_running_stats=True), image
    ),
    "group_norm": Case(partial(normalised, nn.GroupNorm, num_groups=2, num_channels=4), image),
    "frozen_backbone": Case(frozen_backbone, kept_in_eval="backbone"),
    "overrides_train": Case(OverridesTrain),
    "assigned_buffer": Case(AssignedBuffer, by_rank=True),
    "buffer_starts_as_none": Case(BufferStartsAsNone, by_rank=True, in_turn="creates or resizes"),
    "growing_buffer": Case(GrowingBuffer, in_turn="creates or resizes"),
    "cached_table": Case(CachedTable),
    "cached_from_a_buffer": Case(CachedFromABuffer, in_turn="attribute table"),
    "first_pass_differs": Case(ScaledOnce, in_turn="other gradients or buffers"),
    "queue": Case(Queue, in_turn="a tensor's value"),
    "mean_teacher": Case(MeanTeacher),
    "python_counter": Case(Annealed, in_turn="attribute"),
    "extra_state": Case(WithExtraState, in_turn="_extra_state"),
    "helper_object": Case(WithAHelper, in_turn="attribute"),
    "random_features": Case(RandomFeatures, in_turn="other gradients or buffers"),
    "random_wiring": Case(RandomWiring, in_turn="other gradients or buffers"),
    "own_generator": Case(OwnGenerator, in_turn="attribute"),
    "own_numpy_generator": Case(OwnNumpyGenerator, in_turn="attribute"),
    "remembered_tensor": Case(RemembersATensor, in_turn="attribute"),
    "sparse_buffer": Case(SparseGraph, in_turn="sparse"),
}
