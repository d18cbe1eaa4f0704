import pytest

from lockstep.core.errors import UserError
from tests.lockstep.vendors.checks import parity, resumes_exactly
from tests.support import MLP, VIT, training

APEX = "optimizer.backend=apex optimizer.weight_decay=0.3 optimizer.beta1=0.7 optimizer.beta2=0.9 optimizer.eps=1e-4"
UNCAPPED = "optimizer=lamb optimizer.max_weight_norm=null"


@pytest.mark.parametrize(
    ("vendor", "overrides"),
    [
        ("nvidia", "optimizer=adam schedule.warmup_steps=3"),
        ("nvidia", "optimizer=adamw optimizer.exclude_bias_and_norm=true train.clip_norm=0.1"),
        ("nvidia", f"{UNCAPPED} optimizer.weight_decay=0"),
        ("nvidia", f"{UNCAPPED} optimizer.bias_correction=true optimizer.exclude_bias_and_norm=true ensemble.size=2"),
        ("ascend", "optimizer=lamb"),
        ("ascend", "optimizer=lamb optimizer.pin_ratio=true"),
    ],
)
def test_parity_passes(install, vendor, overrides):
    install(vendor)
    assert parity(f"{MLP} {APEX} {overrides}").passed


@pytest.mark.parametrize("fault", [{"max_grad_norm": 1.0}, {"use_nvlamb": False}, {"bias_correction": True}])
def test_parity_finds_a_default_of_theirs_that_is_not_ours(install, monkeypatch, fault):
    install("nvidia")
    from apex import optimizers

    lamb = optimizers.FusedLAMB
    monkeypatch.setattr(optimizers, "FusedLAMB", lambda groups, **options: lamb(groups, **options | fault))
    assert parity(f"{MLP} {APEX} {UNCAPPED} optimizer.weight_decay=0").first.kind == "update"


@pytest.mark.parametrize(("vendor", "overrides"), [("nvidia", "optimizer=adamw"), ("ascend", "optimizer=lamb")])
def test_resume_is_exact(install, vendor, overrides):
    install(vendor)
    assert resumes_exactly(f"{VIT} {APEX} {overrides}")  # whose biases start at zero, where Lamb's ratio is an int


@pytest.mark.parametrize(
    ("vendor", "overrides", "message"),
    [
        ("nvidia", "optimizer=lamb optimizer.pin_ratio=true", "max_weight_norm=null optimizer.pin_ratio=false"),
        ("nvidia", f"{UNCAPPED} optimizer.exclude_bias_and_norm=true optimizer.weight_decay=0", "and_norm=false"),
        ("ascend", f"{UNCAPPED} optimizer.bias_correction=true", "bias_correction=false optimizer.max_weight_norm=10"),
        ("ascend", "optimizer=adam", "requires cuda extensions.\nIt is not on PyPI.*optimizer.backend=native"),
    ],
)
def test_what_it_cannot_express_is_refused(install, vendor, overrides, message):
    install(vendor)
    with pytest.raises(UserError, match=message):
        training(f"{MLP} {APEX} {overrides}")
