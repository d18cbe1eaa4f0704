import copy
from functools import partial

import numpy as np
import pytest
import torch
from timm.optim import Lamb as TimmLamb

from lockstep.optim import Lamb
from tests.library import LAMB, MLP, trained
from tests.support import LENET, advance, distance, rows, run, snapshot


def float64_lamb(weight, grads, lr, decay, cap=10.0, correct=False, pin=False):
    """Returns the weight, and the last step's norms and ratio."""
    w = weight.double().numpy().copy()
    m = v = 0
    for t, g in enumerate((g.double().numpy() for g in grads), 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        u = (
            m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) if correct else m / (np.sqrt(v) + 1e-6)
        ) + decay * w
        size, step = np.linalg.norm(w), np.linalg.norm(u)
        ratio = min(size, cap or np.inf) / step if size and step else 1.0
        w -= lr * (1.0 if pin else ratio) * u
    return torch.from_numpy(w), {"weight_norm": size, "update_norm": step, "trust_ratio": ratio}


def drive(make, weight, grads):
    parameter = torch.nn.Parameter(weight.clone())
    optimizer = make([parameter])
    for parameter.grad in grads:
        optimizer.step()
    return parameter.detach() - weight, optimizer.state[parameter]


@pytest.mark.parametrize(("cap", "correct", "pin"), [(10.0, False, False), (None, True, False), (10.0, False, True)])
def test_equals_float64_arithmetic_above_the_cap(cap, correct, pin):
    weight, grads = torch.randn(30, 20), torch.randn(8, 30, 20).unbind()
    options = {"max_weight_norm": cap, "bias_correction": correct, "pin_ratio": pin}
    update, state = drive(lambda p: Lamb(p, 0.02, weight_decay=0.01, **options), weight, grads)
    expected, statistics = float64_lamb(weight, grads, 0.02, 0.01, cap, correct, pin)
    assert statistics["weight_norm"] > 20
    assert distance(update, expected - weight) < 1e-5
    assert {name: state[name].item() for name in statistics} == pytest.approx(statistics, rel=1e-5)


@pytest.mark.parametrize("correct", [False, True])
@pytest.mark.parametrize(("size", "agree"), [(0.1, True), (1.0, False)], ids=["below-cap", "above-cap"])
def test_equals_timm_only_below_the_cap(correct, size, agree):
    weight, grads = size * torch.randn(30, 20), torch.randn(8, 30, 20).unbind()
    shared = {"lr": 0.02, "weight_decay": 0.01, "bias_correction": correct}
    ours, _ = drive(lambda p: Lamb(p, **shared), weight, grads)
    timms, _ = drive(lambda p: TimmLamb(p, max_grad_norm=None, always_adapt=True, **shared), weight, grads)
    assert distance(ours, timms) < 1e-5 if agree else distance(ours, timms) > 0.1


def test_a_zero_tensor_moves_at_the_first_step():
    update, _ = drive(Lamb, torch.zeros(5), [torch.ones(5)])
    assert (update < 0).all()


def test_resumes_from_its_state_dict():
    weight, grads = torch.randn(4, 3), torch.randn(4, 4, 3).unbind()
    parameter = torch.nn.Parameter(weight.clone())
    saved = Lamb([parameter], 0.1, bias_correction=True).state_dict()
    for parameter.grad in grads:
        optimizer = Lamb([parameter])
        optimizer.load_state_dict(saved)
        optimizer.step()
        saved = copy.deepcopy(optimizer.state_dict())
    assert torch.equal(parameter - weight, drive(lambda p: Lamb(p, 0.1, bias_correction=True), weight, grads)[0])


@pytest.mark.parametrize("bad", [{"lr": -1}, {"eps": -1}, {"betas": (0.9, 1.0)}, {"max_weight_norm": 0}])
def test_refuses_bad_values(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Lamb([torch.nn.Parameter(torch.zeros(1))], **bad)


@pytest.mark.parametrize("variant", ["", "bias_correction", "pin_ratio", "exclude_bias_and_norm"])
@pytest.mark.parametrize("functional", [False, True], ids=["optimizer", "rule"])
def test_the_engine_equals_float64_arithmetic_with_the_cap_active(variant, functional):
    lamb = partial(LAMB, lr=0.01, weight_decay=0.1, max_weight_norm=1.5, **{variant: True} if variant else {})
    built = trained(MLP, lamb, functional=functional)
    first, grads = snapshot(built.engine.weights(), 0), []
    for step in range(1, 7):
        w = {name: t.double().requires_grad_() for name, t in snapshot(built.engine.weights(), 0).items()}
        inputs, targets = built.loader.batch(step).member(0)
        hidden = (inputs.double().flatten(1) @ w["hidden.0.linear.weight"].T + w["hidden.0.linear.bias"]).relu()
        torch.nn.functional.cross_entropy(hidden @ w["head.weight"].T + w["head.bias"], targets).backward()
        grads.append({name: t.grad for name, t in w.items()})
        seen = advance(built, 1, step)
    assert first["hidden.0.linear.weight"].norm() > 1.5
    for name, weight in first.items():
        spared = variant == "exclude_bias_and_norm" and name.endswith("bias")
        expected, statistics = float64_lamb(
            weight,
            [g[name] for g in grads],
            0.01,
            0 if spared else 0.1,
            1.5,
            variant == "bias_correction",
            pin=spared or variant == "pin_ratio",
        )
        assert distance(built.engine.weights()[name][0] - weight, expected - weight) < 5e-5
        assert {key: seen[f"lamb/{name}/{key}"].item() for key in statistics} == pytest.approx(statistics, rel=1e-4)


def test_norms_and_ratios_are_logged_by_name():
    run(f"{LENET} train.max_steps=4 train.log_every=2")
    assert [row["step"] for row in rows("run")] == [2, 4]
    for row in rows("run"):
        weight, update, ratio = (row[f"lamb/conv2.weight/{k}"] for k in ("weight_norm", "update_norm", "trust_ratio"))
        assert ratio == pytest.approx(weight / update)
