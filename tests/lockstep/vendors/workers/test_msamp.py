import json
import os
from pathlib import Path

import pytest

from tests.lockstep.vendors.checks import parity, resumes_exactly
from tests.support import LENET, MLP, ROOT, VIT, cli, distance, run, summary, training, updates, weights

ZERO = "precision.level=O3 engine=deepspeed"
# With a large eps Adam no longer cancels the scale of the gradients.
LINEAR = f"{MLP} optimizer.eps=1 optimizer.lr=0.5"
slow = pytest.mark.slow


@pytest.fixture
def msamp(python):
    precision = "precision=fp8 precision.backend=msamp precision.history=16 precision.around=fp32"
    return f"accelerator=cuda {python} optimizer=adamw {precision}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{LENET} precision.level=O1 precision.exclude=[fc2] train.accumulate=2 train.clip_norm=0.1",
        pytest.param(f"{VIT} precision.level=O2 optimizer=adam optimizer.weight_decay=0.1", marks=slow),
    ],
)
def test_parity_passes(msamp, overrides):
    assert parity(f"{msamp} {overrides}").passed


@slow
def test_parity_finds_the_wrong_decay(msamp, plant):
    plant("msamp/__init__.py", "type(optimizer) is torch.optim.AdamW", "False")
    assert parity(f"{msamp} {MLP} precision.level=O1 optimizer.weight_decay=0.5").first.kind == "update"


@slow
@pytest.mark.parametrize("level", ["precision.level=O1", ZERO])
def test_resume_is_exact(msamp, level):
    assert resumes_exactly(f"{msamp} {MLP} model.dropout=0.3 schedule=cosine {level}", steps=17)


@slow
def test_a_run_scores_alike_without_it(msamp, command):
    trained = run(f"{msamp} {MLP} precision.level=O2 train.max_steps=4")
    assert command("evaluate run=run accelerator=cpu output=scores.json")[0] == 0
    scores = json.loads(Path("scores.json").read_text())
    assert (trained["precision"]["backend"], scores["precision"]["backend"]) == ("msamp", "emulated")
    assert scores["test"]["loss"] == pytest.approx(trained["test"]["loss"], rel=1e-5)


@slow
def test_bf16_is_around_the_products_by_default(msamp):
    trained = run(f"{msamp} {MLP} precision.level=O1 precision.around=auto train.max_steps=2")
    assert (trained["status"], trained["precision"]["around"], trained["device"]) == ("finished", "bf16", "cuda")


@slow
def test_two_ranks_of_its_deepspeed_equal_one_process(msamp):
    alone = training(f"{msamp} {LINEAR} precision.level=O2")
    before, expected = {name: w[0].clone() for name, w in alone.engine.weights().items()}, updates(alone, 3)
    command = f"{msamp} {LINEAR} {ZERO} launcher=torchrun launcher.nproc=2 train.accumulate=2 output_dir=run"
    for steps in (1, 3):  # the second resumes
        path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)])
        result = cli(f"{command} train.max_steps={steps}", PYTHONPATH=path)
        assert result.returncode == 0, result.stderr
    assert summary("run")["world_size"] == 2
    assert distance({name: w - before[name] for name, w in weights("run").items()}, expected) < 0.15
