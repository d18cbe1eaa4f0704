import pytest

from lockstep.core.errors import UserError
from tests.lockstep.vendors.checks import parity, resumes_exactly
from tests.support import LENET, MLP, VIT, advance, custom, distance, facts, rows, run, training, updates

SHARDED = "experiment=ipu_replication"
slow = pytest.mark.slow


@pytest.fixture
def ipu(python):
    return f"accelerator=ipu {python}"


@pytest.mark.slow
def test_a_sharded_run_equals_the_whole_product(ipu):
    summary = run(f"{SHARDED} {ipu}")
    assert summary["max_error"] < 1e-6
    assert (summary["device"], summary["precision"]["backend"]) == ("ipu", "poptorch")
    assert "replica/7/loss" in rows("run")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{MLP} layout.replicas=2 layout.reduction=sum train.accumulate=2 schedule.warmup_steps=3",
        pytest.param(f"{SHARDED} layout.inputs.kind=orthogonal optimizer=lamb", marks=slow),
        pytest.param(f"{SHARDED} layout.replicas=4 layout.inputs.kind=all layout.inputs.size=null", marks=slow),
        pytest.param(f"{VIT} model.dropout=0.5 optimizer.exclude_bias_and_norm=true train.clip_norm=0.1", marks=slow),
        pytest.param(f"{LENET} optimizer=adam optimizer.weight_decay=0.1", marks=slow),
        pytest.param(custom("Small"), marks=slow),
    ],
)
def test_parity_passes(ipu, overrides):
    assert parity(f"{overrides} {ipu}").passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("__init__.py", "= (comm_group_type,", "= (CommGroupType.Consecutive,"),
        pytest.param("options.py", "(input_group_type, input_group_size)", "(input_group_type, 2)", marks=slow),
        pytest.param("options.py", "ReductionType(reduction_type)", "ReductionType.Sum", marks=slow),
    ],
)
def test_parity_finds_a_wrong_group_or_reduction(ipu, plant, file, old, new):
    plant(f"poptorch/{file}", old, new)
    assert not parity(f"{SHARDED} {ipu}").passed


@slow
def test_iterations_and_their_losses_equal_ours(ipu):
    overrides = f"{MLP} data.size=48 train.batch_size=12 layout.replicas=3 layout.iterations=2 layout.outputs=all"
    theirs, ours = training(f"{overrides} {ipu}"), training(overrides)
    assert distance(updates(theirs, 2), updates(ours, 2)) < 1e-5
    seen, expected = advance(theirs, 1, first=3), advance(ours, 1, first=3)
    assert distance(seen, {key: value for key, value in expected.items() if key != "train/grad_norm"}) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [f"{SHARDED} optimizer=adamw schedule=cosine", pytest.param(f"{MLP} model.batch_norm=true", marks=slow)],
)
def test_resume_is_exact(ipu, overrides):
    assert resumes_exactly(f"{overrides} {ipu}")


@slow
def test_divergence_ends_the_run(ipu):
    assert run(f"{SHARDED} optimizer.lr=1e30 {ipu}")["status"] == "diverged"


@slow
def test_the_simulator_needs_no_hardware(ipu):
    overrides = f"{MLP} data.size=32 train.batch_size=32 layout.replicas=32 {ipu}"
    with pytest.raises(UserError, match="no device of 32 IPUs"):
        training(overrides)
    assert facts(f"{overrides} accelerator.simulator=true")["device"] == "ipu simulator"


def test_what_its_program_cannot_do_is_refused(ipu):
    with pytest.raises(UserError, match="40 training samples leave a last batch of 8"):
        training(f"{MLP} train.batch_size=16 {ipu}")
    with pytest.raises(UserError, match=r"would not average hidden\.0\.norm\.running_mean"):
        training(f"{MLP} model.batch_norm=true layout.replicas=2 {ipu}")
