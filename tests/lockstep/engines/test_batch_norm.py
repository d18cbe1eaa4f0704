"""BatchNorm in a batch that is cut into parts: its statistics span the ranks, and not the micro-batches."""

import pytest
import torch
from torch import nn

from lockstep.core.errors import UserError
from lockstep.experiments.builders import build
from lockstep.replicas.layout import Layout
from tests.library import CLASSES, PLAIN_SGD, images, trained
from tests.ranks import on_each
from tests.support import MLP, config, distance, updates


def normalised(frozen=False):
    norms = nn.BatchNorm2d(3, momentum=None), nn.BatchNorm1d(6, affine=frozen)
    layers = [nn.Conv2d(2, 3, 3), norms[0], nn.Tanh(), nn.Flatten(), nn.Linear(108, 6), norms[1], nn.Linear(6, CLASSES)]
    for norm in norms if frozen else ():
        norm.requires_grad_(False).eval()
    return nn.Sequential(*layers)


class SkipsANorm(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(128, CLASSES), nn.BatchNorm1d(CLASSES))

    def forward(self, x):
        return super().forward(x) if torch.rand(()) < 0.5 else self[1](x.flatten(1))


def trained_on(world, options):
    usual = {"model": normalised, "optimizer": PLAIN_SGD, "data": images(23), "batch_size": 9}
    try:
        built = trained(world=world, **usual | options)
        return {name: change for name, change in updates(built, 6).items() if "num_batches" not in name}, built.notes
    except UserError as error:
        return None, str(error)


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"layout": Layout(replicas=2)}], ids=["accumulate", "layout"])
def test_a_run_says_what_its_micro_batches_leave_of_a_batch(options):
    assert "BatchNorm normalises over 4 samples at a time, of a batch of 8." in trained(normalised, **options).notes
    assert "BatchNorm" not in str(trained(lambda: normalised(frozen=True), **options).notes)


def test_ranks_of_unequal_shares_make_the_update_of_one_process_unless_told_otherwise():
    ((expected, _),) = on_each(1, trained_on, {})
    (together, notes), _ = on_each(2, trained_on, {})
    (apart, (note,)), _ = on_each(2, trained_on, {"sync_batchnorm": False})
    assert (notes, "over 5 samples" in note) == ([], True)
    assert distance(together, expected) < 1e-5 < 0.05 < distance(apart, expected)


def update_under(world, engine):
    return updates(build([config(f"{MLP} model.batch_norm=true {engine}")], world), 3)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "deepspeed", "deepspeed engine.zero_stage=3"])
def test_so_do_ranks_that_shard_the_model(engine):
    assert distance(on_each(2, update_under, f"engine={engine}")[0], on_each(1, update_under, "")[0]) < 1e-5


@pytest.mark.parametrize("options", [{"members": 2}, {"model": SkipsANorm}], ids=["stack", "skipped"])
def test_what_cannot_be_synchronised_stops_and_names_the_override(options):
    assert all("train.sync_batchnorm=false" in said for _, said in on_each(2, trained_on, options))
    assert on_each(2, trained_on, options | {"sync_batchnorm": False})[0][0]
