import sys

import pytest

from lockstep.core.errors import UserError
from lockstep.experiments.using.scoring import score
from lockstep.experiments.using.scoring_config import with_groups, with_keys
from lockstep.experiments.using.stored import StoredRun
from lockstep.launch.stacks import obstacle
from lockstep.vendors import te
from tests.support import MLP, VIT, config, run

TE = f"{VIT} precision=fp8 precision.backend=te"
APEX = f"{MLP} optimizer=adamw optimizer.backend=apex"
IPU = f"{MLP} accelerator=ipu accelerator.python=python3.8"
MSAMP = (
    f"{MLP} optimizer=adamw accelerator=cuda accelerator.python=python3.8 "
    "precision=fp8 precision.backend=msamp precision.history=16 precision.level=O2"
)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{TE} ensemble.size=2 precision.level=O1", "ensemble.size=1; precision.level=null"),
        (f"{TE} precision=fp8_rowwise", "precision=fp8, fp8_current or mxfp8"),
        (f"{TE} model.activation=gelu model.dropout=0.1", "gelu_tanh, relu or silu; model.dropout=0"),
        (f"{APEX} optimizer=sgd engine=fsdp", "adam, adamw or lamb; whole tensors"),
        (f"{IPU} layout.replicas=128", "asks for 128 IPUs, and one process can drive 64"),
        (f"{IPU} precision=fp16 launcher=torchrun", "precision=fp32; one process"),
        (f"{IPU} layout.iterations=2 schedule=cosine", "a constant rate"),
        (f"{IPU} optimizer=lamb train.clip_norm=1", "train.clip_norm=null with LAMB"),
        (f"{MLP} accelerator=ipu", "not on PyPI.*accelerator.python. accelerator=cpu"),
        (f"{MSAMP} precision.history=1024", "precision.history=16"),
        (f"{MSAMP} precision.level=O3", "engine=deepspeed at stage 1 or 2"),
        (f"{MSAMP} launcher=torchrun", "precision.level=O3 engine=deepspeed"),
        (f"{MSAMP} precision.backend=auto", "accelerator.python is the interpreter of MS-AMP"),
        (f"{MLP} accelerator=mps precision=fp8 precision.backend=torch", "precision.backend=emulated"),
    ],
)
def test_what_a_vendor_cannot_express_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        config(overrides)


@pytest.mark.parametrize("overrides", [TE, APEX, IPU, MSAMP])
def test_a_vendors_job_runs_alone_and_evaluates_without_the_vendor(overrides):
    assert bool(obstacle(config(overrides).plain())) == (overrides != APEX)  # whose optimizers step views of a stack
    scored = with_keys(with_groups(config(overrides).plain(), {}), {})
    assert (scored.worker, scored.uses_apex, scored.precision.backend) == (None, False, "auto")


def test_deepspeeds_launcher_gives_apex_whole_tensors():
    assert config(f"{APEX} launcher=deepspeed").zero_stage is None


def test_a_run_scores_alike_where_its_vendors_are_missing(install, monkeypatch):
    install("te")
    install("nvidia")
    monkeypatch.setattr(te, "DEVICE_TYPE", "cpu")
    summary = run(f"{TE} optimizer.backend=apex train.max_steps=3")
    for module in ("transformer_engine.pytorch", "apex"):
        monkeypatch.setitem(sys.modules, module, None)
    stored = StoredRun.open({"run": "run"})
    scores = score(with_keys(with_groups(stored.frozen, {"accelerator": "cpu"}), {}), stored, as_trained=True)
    assert (summary["precision"]["backend"], scores["precision"]["backend"]) == ("te", "emulated")
    assert scores["test"]["loss"] == pytest.approx(summary["test"]["loss"], rel=1e-4)
