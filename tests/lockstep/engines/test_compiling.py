from functools import partial

import pytest

from lockstep.core.errors import UserError
from tests.library import SPIRAL_MLP, spirals, trained
from tests.support import training


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", False),
        ("ensemble.size=500", True),
        ("ensemble.size=500 train.max_steps=1", True),  # so that stopping early and resuming equals one run
        ("ensemble.size=500 train.compile=false", False),
        ("model=vit data=digits precision=fp8", False),
        ("model=vit data=synthetic precision=fp8 train.epochs=200", True),
        ("model=vit data=synthetic train.epochs=200", False),
    ],
)
def test_auto_follows_from_the_config(overrides, expected):
    assert training(overrides).execution.compiled is expected


def test_without_a_compiler_auto_runs_eagerly_and_says_so(monkeypatch):
    said = []
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("lockstep.engines.compiling.log.warning", said.append)
    long_stack = partial(trained, SPIRAL_MLP, members=10, data=spirals(), batch_size=100, epochs=100_000)
    assert long_stack(compile="auto").execution.compiled is False
    assert "Running eagerly" in said[0]
    with pytest.raises(UserError, match="no-such-compiler was not found"):
        long_stack(compile=True)


def test_a_compiler_that_drops_casts_gets_no_emulated_16_bits(monkeypatch):
    monkeypatch.setattr("lockstep.engines.compiling.KEEPS_CASTS", False)
    with pytest.raises(UserError, match=r"needs torch 2\.14"):
        trained(compile=True, precision="bf16", backend="emulated")
