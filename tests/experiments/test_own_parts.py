"""A user's own loss and optimizer, and timm's models."""

import pytest
import timm.optim
import torch

from lockstep.core.errors import UserError
from lockstep.core.world import ALONE
from tests.custom_models import focal
from tests.support import MLP, TINY_DATA, distance, parity, plain_model, run, same_bits, training, updates, weights

OWN = f"{MLP} optimizer=custom optimizer.lr=0.01 optimizer._target_="
TIMM = f"{TINY_DATA} model=timm data.shape=[3,32,32]"


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize(
    ("target", "create"),
    [
        ("torch.optim.Rprop", torch.optim.Rprop),  # its state does not start at zero
        ("timm.optim.Lamb", timm.optim.Lamb),  # it counts in its parameter group
        ("torch.optim.NAdam +optimizer.betas=[0.5,0.9]", lambda w, lr: torch.optim.NAdam(w, lr, (0.5, 0.9))),
    ],
)
def test_an_own_optimizer_and_loss_follow_a_plain_loop(target, create, members):
    overrides = f"{OWN}{target} loss._target_=tests.custom_models.focal +loss.gamma=2 ensemble.size={members}"
    built, model = training(overrides), plain_model(overrides)
    start, optimizer = {n: w.detach().clone() for n, w in model.named_parameters()}, create(model.parameters(), 0.01)
    for step in range(1, 7):
        inputs, targets = built.loader.batch(step).member(0)
        optimizer.zero_grad()
        focal(model(inputs), targets, 2).backward()
        optimizer.step()
    expected = {name: weight.detach() - start[name] for name, weight in model.named_parameters()}
    assert distance({name: rows[0] for name, rows in updates(built, 6).items()}, expected) < 1e-4


def test_an_own_optimizer_resumes_bit_for_bit():
    base = f"{OWN}timm.optim.Lamb precision=fp16 precision.initial_scale=1048576 schedule=cosine train.epochs=3"
    for overrides, folder in ((base, "whole"), (f"{base} train.max_steps=7", "run"), (base, "run")):
        run(overrides, folder)
    assert same_bits(weights("run"), weights("whole"))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_models_adapt_to_the_data_and_keep_timms_names(name):
    overrides = f"{TIMM} model.name={name} train.max_steps=1"
    run(overrides)
    size = {"img_size": 32} if "vit" in name else {}
    timm.create_model(name, num_classes=4, **size).load_state_dict(weights("run"))
    assert parity(ALONE, f"{overrides} parity.steps=1").passed


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{OWN}torch.optim.SGD +optimizer.momentun=1", "unexpected keyword argument 'momentun'"),
        (f"{OWN}torch.optim.SGD +optimizer.momentum=-1", "refuses its arguments"),
        (f"{MLP} optimizer=custom", "optimizer._target_"),
        (f"{MLP} loss._target_=torch.nn.CrossEntropyLoss +loss.reduction=none", "one number"),
        (f"{MLP} loss._target_=torch.nn.NLLLoss train.label_smoothing=0.1", r"floats shaped \[batch, 4\]"),
        (f"{MLP} +loss.gamma=2", "loss._target_"),
        (f"{TIMM} model.name=resnet81", "Nearest: model.name=resnet"),
        (f"{TIMM} +model.widht=3", "timm cannot build resnet18"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(UserError, match=message):
        training(overrides)
