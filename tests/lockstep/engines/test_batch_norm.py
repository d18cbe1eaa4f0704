"""BatchNorm in a batch that is cut into parts: a warning, or statistics over all ranks."""

import pytest
from torch import nn

from lockstep.core.errors import UserError
from lockstep.replicas.layout import Layout
from tests.library import CLASSES, PLAIN_SGD, images, trained
from tests.ranks import on_each
from tests.support import distance, updates


def normalised(frozen=False):
    norms = nn.BatchNorm2d(3, momentum=None), nn.BatchNorm1d(6, affine=frozen)
    layers = [nn.Conv2d(2, 3, 3), norms[0], nn.Tanh(), nn.Flatten(), nn.Linear(108, 6), norms[1], nn.Linear(6, CLASSES)]
    for norm in norms if frozen else ():
        norm.requires_grad_(False).eval()
    return nn.Sequential(*layers)


def trained_on(world, options):
    try:
        built = trained(normalised, PLAIN_SGD, world=world, **{"data": images(23), "batch_size": 9} | options)
    except UserError as error:
        return None, [str(error)]
    return updates(built, 3), built.warnings


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"layout": Layout(replicas=2)}], ids=["accumulate", "layout"])
def test_parts_of_a_batch_get_a_warning_unless_the_layers_are_frozen(options):
    (warning,) = trained(normalised, **options).warnings
    assert "over 4 samples at a time, and not over the batch of 8" in warning
    assert trained(lambda: normalised(frozen=True), **options).warnings == []


def test_synchronised_ranks_of_unequal_shares_make_the_update_of_one_process():
    ((expected, warnings),) = on_each(1, trained_on, {})
    (apart, (warning,)), _ = on_each(2, trained_on, {})
    (together, none), _ = on_each(2, trained_on, {"sync_batchnorm": True})
    assert warnings == none == []
    assert "train.sync_batchnorm=true" in warning
    learned = [name for name in expected if "num_batches" not in name]
    errors = [
        distance(*({name: of[name] for name in learned} for of in (ours, expected))) for ours in (together, apart)
    ]
    assert errors[0] < 1e-5
    assert errors[1] > 0.05


def test_a_stack_cannot_be_synchronised():
    (_, (refusal,)), _ = on_each(2, trained_on, {"sync_batchnorm": True, "members": 2})
    assert "one model under engine=ddp" in refusal
