"""The tuned recipes in small, and the peer that they are timed against."""

import shutil

import pytest
import torch

from benchmarks.peers import nano_gpt
from lockstep.core.errors import UserError
from lockstep.experiments.config.validation import validate
from lockstep.migration.configs import upgrade_config
from tests.support import TINY_DATA, config, distance, run, same_bits, training, updates, weights
from tests.texts import write

pytestmark = pytest.mark.usefixtures("without_pages")

CNN = f"{TINY_DATA} model.channels=[8,8] train.epochs=2"
GPT = "data=text data.path=text.txt data.context=12 model.width=12 model.depth=1 train.batch_size=4"
SPEEDRUN = f"experiment=cifar_speedrun {CNN}"


@pytest.mark.parametrize(
    "overrides",
    [
        f"experiment=cifar_speedrun_gpu {CNN}",
        f"experiment=shakespeare_gpu {GPT}",
        f"experiment=shakespeare {GPT} precision=fp8",
        f"{SPEEDRUN} precision.backend=emulated",
        f"{SPEEDRUN} precision=fp8 precision.convolutions=true",
    ],
)
def test_a_recipe_moves_every_weight(overrides):
    write()
    built = training(overrides)
    moved = updates(built, 2)
    assert [name for name, update in moved.items() if not 0 < update.norm() < torch.inf] in ([], ["whitening.basis"])
    assert built.coverage is None or built.coverage.share > 0.8


def test_an_experiments_rates_stay_with_its_optimizer():
    assert config("experiment=shakespeare").optimizer != config("model=gpt optimizer=muon").optimizer
    assert config("experiment=shakespeare optimizer=adamw").optimizer == config("model=gpt").optimizer


def test_a_resumed_cnn_ends_with_the_same_bits():
    run(SPEEDRUN, "whole")
    run(f"{SPEEDRUN} train.max_steps=3")
    run(SPEEDRUN)
    assert same_bits(weights("run"), weights("whole"))


def test_a_run_of_the_earlier_shakespeare_resumes_with_its_own_settings():
    write()
    command = "experiment=shakespeare data=text data.path=text.txt model.depth=1"
    earlier = (
        f"{command} model.width=96 model.heads=3 data.context=64 "
        "optimizer.lr=0.03 optimizer.weight_decay=0.05 optimizer.momentum=0.9"
    )
    run(earlier, "whole")
    run(f"{earlier} train.max_steps=1")
    with pytest.raises(UserError, match=r"model\.width: 96 there, 32 now"):
        run(f"{command} model.width=32")
    run(command)
    assert same_bits(weights("run"), weights("whole"))


SMALLEST = "data=synthetic data.size=8 data.test_size=4 data.shape=[1,4,4] model.channels=[8]"
EARLIER_SPEEDRUN = (
    f"model=cnn {SMALLEST} model.average_flips=true data.flip=alternating train.epochs=5 train.batch_size=250 "
    "optimizer.lr=0.12 optimizer.weight_decay=0.05 optimizer.adamw_lr=0.02"
)


@pytest.mark.parametrize("precision", ["", "precision=fp32"])
def test_a_run_of_the_earlier_cifar_speedrun_resumes_with_its_own_settings(precision):
    run(EARLIER_SPEEDRUN, "whole")
    run(f"{EARLIER_SPEEDRUN} train.max_steps=1")
    run(f"experiment=cifar_speedrun {SMALLEST} {precision}")
    assert same_bits(weights("run"), weights("whole"))


@pytest.mark.parametrize("grid", ["seed=0,1", "precision=fp32,bf16"])
def test_a_new_job_in_a_sweep_of_an_earlier_recipe_trains_as_the_old_ones_did(grid, command, monkeypatch):
    monkeypatch.setattr("lockstep.report.pages._write", lambda *_: None)
    assert command(f"train -m {EARLIER_SPEEDRUN} {grid} output_dir=whole")[0] == 0
    shutil.copytree("whole", "sweep")
    shutil.rmtree("sweep/1")
    status, said = command(f"train -m experiment=cifar_speedrun {SMALLEST} {grid} output_dir=sweep")
    assert status == 0, said
    assert same_bits(weights("sweep/1"), weights("whole/1"))


@pytest.mark.parametrize(("epochs", "sides"), [(1, [8]), (3, [4, 8, 8]), (4, [4, 4, 8, 8])])
def test_the_images_are_small_for_a_share_of_the_epochs(epochs, sides):
    loader = training(f"{SPEEDRUN} data.shape=[1,8,8] data.shrink=0.5 data.shrink_until=0.5 train.{epochs=}").loader
    assert [loader.batch((epoch + 1) * loader.steps_per_epoch).inputs.shape[-1] for epoch in range(epochs)] == sides


def test_a_run_that_shrinks_its_images_keeps_its_length():
    run(f"{SPEEDRUN} schedule=constant")
    with pytest.raises(UserError, match=r"shrink_until over train\.epochs=2"):
        run(f"{SPEEDRUN} schedule=constant train.epochs=4")


def test_a_stacked_cnn_makes_the_update_of_its_solo_run():
    job = f"{SPEEDRUN} precision=fp32 train.epochs=2 train.batch_size=1000"  # a step at each size of the images
    stacked = updates(training(f"{job} seed=0", f"{job} seed=1"), 2)
    solo = updates(training(f"{job} seed=1"), 2)
    assert distance({name: update[1:] for name, update in stacked.items()}, solo) < 1e-4


def test_a_stored_gpt_without_the_key_has_no_token_shift():
    stored = config("model=gpt").plain()
    del stored["model"]["token_shift"]
    assert validate(upgrade_config(stored, 2)) == config("model=gpt")


def test_the_peer_has_the_size_and_the_schedule_of_nanogpt():
    model = nano_gpt.NanoGPT(65)
    assert sum(weight.numel() for weight in model.parameters()) == 804_096
    assert [nano_gpt.rate(step) for step in (100, 1050, 2000)] == pytest.approx([1e-3, 5.5e-4, 1e-4])
