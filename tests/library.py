"""Tiny trainings that are assembled by the library, with no config. Vary a model or an optimizer with `partial`."""

from dataclasses import fields, replace
from functools import partial

import torch

from lockstep.core.world import ALONE
from lockstep.data import offline
from lockstep.models import lenet, mlp, vit
from lockstep.optim import Lamb
from lockstep.optim.groups import built_in
from lockstep.precision.half import HALVES, LossScaling
from lockstep.precision.policy import precision_named
from lockstep.precision.recipes import RECIPES
from lockstep.precision.storage import LEVELS
from lockstep.training.assembly import assemble
from lockstep.training.setup import Job, Setup
from tests import custom_models

SHAPE, CLASSES = (2, 8, 8), 4


def images(size=40):
    return offline.synthetic(0, size, 20, SHAPE, CLASSES)


def spirals():
    return offline.spirals(0, 100, 50, rotations=1.0, noise=0.05)


MLP = partial(mlp.MLP, SHAPE, CLASSES, hidden=[24])
LENET = partial(lenet.LeNet, SHAPE, CLASSES, channels=[4, 6], hidden=20)
VIT = partial(vit.ViT, SHAPE, CLASSES, depth=2, width=16, patch=4)
AWKWARD = partial(custom_models.Awkward, SHAPE, CLASSES)
SPIRAL_MLP = partial(mlp.MLP, (2,), 2)
BLOCKS = ("blocks.*",)  # what a config converts of the ViT

SGD = partial(built_in, torch.optim.SGD, lr=0.02, momentum=0.9)
PLAIN_SGD = partial(built_in, torch.optim.SGD, lr=0.1)
ADAM = partial(built_in, torch.optim.Adam, lr=0.002)
ADAMW = partial(built_in, torch.optim.AdamW, lr=0.002, weight_decay=0.01)
LAMB = partial(built_in, Lamb, lr=0.005, weight_decay=0.01)


def dynamic(initial=2.0**16):
    return LossScaling(initial, dynamic=True)


PRECISIONS = {name: precision_named(name, torch.device("cpu")) for name in ("fp32", *HALVES, *RECIPES)}
# For costly tests. These two differ from nvfp4 and fp8_rowwise only in their formats and scale rules.
KINDS = {name: each for name, each in PRECISIONS.items() if name not in ("nvfp4_4over6", "int8")}


def precision(name, around=None, level=None, **changes):
    """A named precision, varied. `around` names that of all but the quantised matmuls."""
    chosen = PRECISIONS[name]
    if around:
        chosen = replace(PRECISIONS[around], recipe=chosen.recipe)
    return replace(chosen, level=level and LEVELS[level], **changes)


def trained(model=MLP, optimizer=SGD, members=1, world=ALONE, **options):
    """A training that is ready to step. `options` are fields of `Job` or `Setup`; a precision may be a name."""
    job = Job(optimizer, **{field.name: options.pop(field.name) for field in fields(Job) if field.name in options})
    if isinstance(options.get("precision"), str):
        options["precision"] = PRECISIONS[options["precision"]]
    members = range(members) if isinstance(members, int) else members
    defaults = {"data": images(), "jobs": [job], "batch_size": 8, "epochs": 10}
    return assemble(Setup(model=model, members=members, **defaults | options), world)


def seeded(model, seed=0):
    """The plain model that a training with this seed starts from."""
    torch.manual_seed(seed)
    return model()
