"""The form of the step that a GPU gets, run on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.engines.compiling import compiled
from lockstep.engines.update import update
from tests.support import MLP, VIT, advance, distance, same_bits, training, updates

# The first steps overflow and are skipped.
OPTIONS = (
    "optimizer=lamb precision=fp8 precision.around=fp16 precision.level=O3 precision.initial_scale=4194304 "
    "train.clip_norm=1 train.ema=0.9 train.accumulate=2 schedule=cosine schedule.warmup_steps=3"
)


class NoReading(TorchDispatchMode):
    """Fails at any operation that would make a host wait for its device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), func
        return func(*args, **kwargs or {})


def test_a_step_can_do_without_reading_a_value_and_gives_the_same_bits():
    peeking, blind = (training(f"{VIT} {OPTIONS} precision.backend=torch") for _ in range(2))
    blind.engine._peek = False
    assert 0 < advance(peeking, 10)["train/skipped_steps"] < 10
    advance(blind, 10)
    assert same_bits(blind.engine.state(), peeking.engine.state())
    batch = blind.loader.batch(11)
    with NoReading():
        blind.engine.step(batch, 11)
    with pytest.raises(AssertionError, match="_local_scalar_dense"), NoReading():
        peeking.engine.step(batch, 11)


@pytest.mark.parametrize(
    "optimizer",
    [
        "sgd optimizer.nesterov=true",
        "sgd optimizer.momentum=0 precision=fp16 precision.initial_scale=4194304",
        "adam optimizer.exclude_bias_and_norm=true",
        "adamw schedule=cosine",
        "lamb optimizer.bias_correction=true optimizer.exclude_bias_and_norm=true",
        "lamb optimizer.max_weight_norm=1",
    ],
)
def test_the_update_in_place_equals_the_pure_one(optimizer):
    overrides = f"{MLP} optimizer={optimizer} optimizer.weight_decay=0.1 train.clip_norm=1 train.ema=0.5"
    in_place, pure = training(overrides), training(overrides)
    pure.engine._on_host = None
    assert distance(updates(in_place, 9), updates(pure, 9)) < (1e-3 if "fp16" in optimizer else 1e-5)
    ours, theirs = ({key: float(value) for key, value in advance(each, 1, 10).items()} for each in (in_place, pure))
    assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["null", "O3"])
def test_the_update_and_the_scaled_matmul_compile(level):
    base = f"{MLP} optimizer=lamb precision=fp8 precision.backend=torch train.clip_norm=1 train.ema=0.5"
    base += f" precision.level={level}"
    built = training(f"{base} train.compile=true")
    built.engine._peek, built.engine._on_host, built.engine._update = False, None, compiled(update)
    with torch._dynamo.error_on_graph_break(True):
        ours = updates(built, 2)
    assert distance(ours, updates(training(base), 2)) < 1e-4
