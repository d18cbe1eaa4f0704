import sys
from types import SimpleNamespace

import pytest
import torch

from lockstep.core.errors import UserError
from lockstep.vendors import npu
from tests.lockstep.vendors.checks import parity
from tests.support import MLP, advance, same_bits, snapshot, training

NPU = f"{MLP} accelerator=npu"


@pytest.fixture
def chip(install, monkeypatch):
    """Only the real torch_npu can teach torch its device type, so the CPU computes."""
    install("ascend")
    monkeypatch.setattr(npu, "torch", SimpleNamespace(device=lambda kind, index: torch.device("cpu")))
    from torch_npu.npu import utils

    return utils


def test_the_index_chooses_the_npu(chip):
    assert parity(f"{NPU} accelerator.index=1 optimizer=lamb optimizer.backend=apex").passed
    assert sys.modules["torch_npu.npu"].selected == 1
    with pytest.raises(UserError, match="asks for device 2, and torch sees 2 NPU devices"):
        training(f"{NPU} accelerator.index=2")


def test_the_flag_skips_the_step_that_raised_it(chip):
    built = training(f"{NPU} precision=fp16 precision.initial_scale=64")
    chip.flag = True  # as an evaluation might leave it
    assert advance(built, 1)["train/skipped_steps"] == 0
    before = snapshot(built.engine.weights())
    built.execution.network.model.register_forward_hook(lambda *_: setattr(chip, "flag", True))
    assert advance(built, 1, first=2)["train/skipped_steps"] == 1
    assert same_bits(built.engine.weights(), before)
    assert built.engine.state()["loss_scale/value"] == 32


def test_members_cannot_share_the_flag(chip):
    with pytest.raises(UserError, match="one overflow flag"):
        training(f"{NPU} precision=fp16 ensemble.size=2")


def test_a_missing_device_is_told(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"CANN.*accelerator=cpu"):
        training(NPU)
    with pytest.raises(UserError, match="Apple silicon"):
        training(f"{MLP} accelerator=mps")
