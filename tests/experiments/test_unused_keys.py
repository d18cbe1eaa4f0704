"""A key that was typed and would change nothing stops the run, also where it has its default value."""

import pytest
from torch.utils.data import DataLoader

from lockstep.core.errors import UserError
from lockstep.experiments.builders.datasets import build_data
from lockstep.experiments.builders.unused import check_keys_are_used
from lockstep.experiments.config.composition import as_chosen
from lockstep.experiments.config.validation import validate
from lockstep.experiments.schema import Config
from tests.experiments.test_as_asked import OPTIMIZER
from tests.experiments.test_loaders import own, pad, sentences
from tests.support import MLP, config, run, summary

pytestmark = pytest.mark.usefixtures("without_pages")
LOADER = own("bag", "text")


def dropping():
    return DataLoader(sentences(True), 8, collate_fn=pad, drop_last=True)


def check(overrides):
    typed = validate(as_chosen(config(overrides).plain(), overrides.split()))
    on_a_rank = Config.model_validate(typed.for_ranks())
    check_keys_are_used(on_a_rank, build_data(on_a_rank))


@pytest.mark.parametrize(
    ("overrides", "unused", "used"),
    [
        (LOADER, "train.batch_size=64", "train.batch_size=8"),
        (LOADER, "train.eval_batch_size=1000", "train.eval_batch_size=8"),
        (f"{LOADER} data._target_={__name__}.dropping", "train.drop_last=false", "train.drop_last=true"),
        pytest.param(own("linear", "stream"), "train.epochs=10", "train.max_steps=10", marks=pytest.mark.slow),
        (MLP, "schedule.warmup=linear", "schedule.warmup=linear schedule.warmup_steps=0"),
        (MLP, "data.shrink=0.75", "data.shrink=0.75 data.shrink_until=0.0"),
        (MLP, "layout.reduction=mean", "layout.reduction=mean layout.replicas=2"),
        (MLP, "engine.reduce_micro_batches=true", "engine.reduce_micro_batches=true engine=fsdp"),
    ],
)
def test_it_is_refused_and_its_twin_is_not(overrides, unused, used):
    with pytest.raises(UserError, match=f"{unused.partition('=')[0]}.* would change nothing"):
        check(f"{overrides} {unused}")
    check(f"{overrides} {used}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "key"), [(LOADER, "train.batch_size=64"), (f"{OPTIMIZER}.fixed_rate", "optimizer.lr=0.001")]
)
def test_the_command_stops_and_a_run_that_has_begun_with_it_resumes(command, overrides, key):
    arguments = f"train {overrides} {key} accelerator=cpu train.max_steps=2 output_dir=run"
    status, output = command(arguments)
    assert (status, f"{key} would change nothing" in output) == (2, True)
    run(f"{overrides} {key} train.max_steps=1")  # which stores what an earlier version did
    assert (command(arguments)[0], summary("run")["steps"]) == (0, 2)


@pytest.mark.slow
def test_a_sweep_stops_before_its_first_job(command):
    status, output = command(f"train -m {LOADER} train.batch_size=64 seed=0,1 output_dir=sweep")
    assert (status, "train.batch_size=64 would change nothing" in output) == (2, True)
