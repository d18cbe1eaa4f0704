"""The forms that inputs and outputs take, and models from other libraries."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tests.conformance.case import CLASSES, LENGTH, VOCABULARY, WIDTH, Case, image, sequence, tokens, vector


def record():
    ids = tokens()
    return {"ids": ids, "mask": ids != 0, "numbers": vector()}


def masked_sequence():
    return sequence(), torch.rand(LENGTH) < 0.7, torch.randint(4, ())


class ChangesItsInput(nn.Linear):
    def forward(self, x):
        x -= 0.5
        return super().forward(x.relu_())


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 4)
        self.head = nn.Bilinear(4, WIDTH, CLASSES)

    def forward(self, numbers, ids, mask=None):
        return self.head(self.embedding(ids).masked_fill(~mask[..., None], 0).mean(1), numbers)


class WholeDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, batch):
        words = self.embedding(batch.pop("ids")) * batch["mask"][..., None]
        return self.head(words.mean(1) + batch["numbers"])


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, CLASSES, 3, padding="same")
        self.offsets = nn.Parameter(torch.randn(4, CLASSES))

    def forward(self, x, valid, group):
        return self.conv(torch.where(valid[..., None], x, 0).mT).mean(2) + self.offsets[group]


class Pair(NamedTuple):
    logits: Tensor
    features: Tensor


@dataclass
class Output:
    features: Tensor
    logits: Tensor
    attentions: Tensor | None = None


class Wrapped(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.body = nn.Linear(WIDTH, 4)
        self.head = nn.Linear(4, CLASSES)
        self.projection = nn.Linear(4, 2)  # which the loss does not reach

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.kind(logits=self.head(hidden), features=self.projection(hidden))


def googlenet(**options):
    """In float64, since 57 BatchNorm layers, the last of them over five values, amplify the rounding of float32."""
    from torchvision import models

    return models.googlenet(num_classes=CLASSES, aux_logits=True, init_weights=False, **options).double()


def double_image():
    return image(32).double()


def main_logits(model, images):
    return model(images).logits if model.training else model(images)


def from_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=CLASSES, **options)


CASES = {
    "input_changed_in_place": Case(partial(ChangesItsInput, WIDTH, CLASSES)),
    "dict_as_keywords": Case(Keywords, record, logits=lambda model, inputs: model(**inputs)),
    "dict_as_one_argument": Case(WholeDict, record),
    "tuple_of_inputs": Case(Positional, masked_sequence, logits=lambda model, inputs: model(*inputs)),
    "dict_output": Case(partial(Wrapped, dict), logits=lambda model, x: model(x)["logits"]),
    "namedtuple_output": Case(partial(Wrapped, Pair), logits=lambda model, x: model(x).logits),
    "dataclass_output": Case(partial(Wrapped, Output), logits=lambda model, x: model(x).logits),
    "googlenet": Case(
        googlenet,
        double_image,
        by_rank=True,
        output=0,
        logits=main_logits,
        steps=2,
        slow=True,
    ),
    "timm_resnet": Case(partial(from_timm, "test_resnet"), partial(image, 32), by_rank=True, steps=2, slow=True),
    "timm_vit": Case(partial(from_timm, "test_vit", img_size=32), partial(image, 32), steps=2, slow=True),
}
