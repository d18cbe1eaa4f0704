"""The two engines for one model against each other, and the form of their steps that a GPU gets, run on the CPU."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.engines.compiling import compiled
from lockstep.engines.plain import PlainEngine
from lockstep.engines.step import update
from lockstep.precision.half import LossScaling
from tests.library import ADAM, ADAMW, BLOCKS, LAMB, MLP, PLAIN_SGD, SGD, VIT, dynamic, precision, trained
from tests.support import advance, distance, same_bits, snapshot, updates

EXTRAS = {"clip_norm": 1, "ema": 0.9, "accumulate": 2, "decay": "cosine", "warmup_steps": 3}


class NoReading(TorchDispatchMode):
    """Fails at any operation that would make a host wait for its device, unless its tensor always lies on the host."""

    def __init__(self, on_host=lambda _: False):
        super().__init__()
        self.on_host = on_host

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        assert not reads or self.on_host(args[0]), func
        return func(*args, **kwargs or {})


def test_a_functional_step_can_do_without_reading_a_value_and_gives_the_same_bits():
    overflowing = precision("fp8", around="fp16", level="O3", include=BLOCKS, loss_scaling=dynamic(2**22))
    reading, blind = (trained(VIT, LAMB, precision=overflowing, backend="torch", **EXTRAS) for _ in range(2))
    assert not isinstance(blind.engine, PlainEngine)
    blind.engine._host_sync = False
    assert 0 < advance(reading, 10)["train/skipped_steps"] < 10
    advance(blind, 10)
    assert same_bits(blind.engine.state(), reading.engine.state())
    batch = blind.loader.batch(11)
    with NoReading():
        blind.engine.step(batch, 11)
    with pytest.raises(AssertionError, match="_local_scalar_dense"), NoReading():
        reading.engine.step(batch, 11)


def without_host_sync(built):
    assert isinstance(built.engine, PlainEngine)
    assert built.engine._optimizer.can_skip
    built.engine._host_sync = built.engine._on_cpu = False
    return built


@pytest.mark.parametrize("optimizer", [PLAIN_SGD, partial(ADAMW, eps=1e-5)], ids=["sgd", "adamw"])
def test_a_plain_step_with_a_fused_optimizer_can_do_without_reading_a_value(optimizer):
    """The host clips in fp64 and the device in fp32, so the two differ in the last bit."""
    build = partial(trained, MLP, optimizer, precision=precision("fp8", loss_scaling=LossScaling(64)), **EXTRAS)
    reading, blind = build(), without_host_sync(build())
    assert distance(updates(blind, 10), updates(reading, 10)) < 1e-5
    assert distance(*(each.engine.state()["history/amaxes"] for each in (blind, reading))) < 1e-6

    def no_reading(engine):
        """The loss scale lies on the host, and so does the schedule, which alone computes in fp64."""
        return NoReading(lambda tensor: tensor is engine._state.loss_scale.value or tensor.dtype == torch.float64)

    batch = blind.loader.batch(11)
    with no_reading(blind.engine):
        blind.engine.step(batch, 11)
    assert blind.engine.state()["steps"].tolist() == [11]
    with pytest.raises(AssertionError, match="_local_scalar_dense"), no_reading(reading.engine):
        reading.engine.step(batch, 11)


@pytest.mark.parametrize("host_sync", [True, False])
@pytest.mark.parametrize("optimizer", [PLAIN_SGD, ADAMW], ids=["sgd", "adamw"])
def test_a_plain_model_that_diverges_is_frozen_whoever_decides(optimizer, host_sync):
    built = trained(MLP, optimizer, precision="fp8", **EXTRAS)
    built = built if host_sync else without_host_sync(built)
    advance(built, 3)
    before, batch = snapshot(built.engine.state()), built.loader.batch(4)
    built.engine.step(batch._replace(inputs=batch.inputs * torch.nan), 4)
    advance(built, 2, first=5)
    assert built.engine.diverged_at().tolist() == [4]
    after = built.engine.state()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {"alive"}


def two_groups(model):
    groups = [{"params": model.hidden.parameters()}, {"params": model.head.parameters(), "lr": 0.01, "eps": 1e-3}]
    return torch.optim.AdamW(groups, 0.002, (0.8, 0.99), weight_decay=0.1)


def decaying(optimizer, **options):
    return partial(optimizer, weight_decay=0.1, **options)


RULES = {
    "nesterov": {"optimizer": decaying(SGD, nesterov=True)},
    "skipped steps": {
        "optimizer": decaying(SGD, momentum=0),
        "precision": precision("fp16", loss_scaling=dynamic(2**22)),
    },
    "adam": {"optimizer": decaying(ADAM, exclude_bias_and_norm=True)},
    "adamw": {"optimizer": decaying(ADAMW), "decay": "cosine"},
    "two groups": {"optimizer": two_groups, "decay": "cosine", "warmup_steps": 3},
    "corrected lamb": {"optimizer": decaying(LAMB, bias_correction=True, exclude_bias_and_norm=True)},
    "capped lamb": {"optimizer": decaying(LAMB, max_weight_norm=1)},
}


@pytest.mark.parametrize("case", RULES)
def test_torchs_optimizer_equals_the_rule_that_a_stack_uses(case):
    build = partial(trained, clip_norm=1, ema=0.5, **RULES[case])
    plain, by_rule = build(), build(functional=True)
    assert isinstance(plain.engine, PlainEngine)
    assert by_rule.execution.functional.groups
    assert distance(updates(plain, 9), updates(by_rule, 9)) < (1e-3 if "precision" in RULES[case] else 1e-5)
    ours, theirs = ({key: float(value) for key, value in advance(each, 1, 10).items()} for each in (plain, by_rule))
    assert ours == pytest.approx(theirs, rel=1e-3)
    ours, theirs = ({key: (t.shape, t.dtype) for key, t in each.engine.state().items()} for each in (plain, by_rule))
    assert ours == theirs


@pytest.mark.slow
def test_the_update_and_the_scaled_matmul_compile():
    build = partial(trained, MLP, LAMB, precision=precision("fp8", level="O3"), backend="torch", clip_norm=1, ema=0.5)
    built = build(compile=True, functional=True)
    built.engine._host_sync = False
    built.engine._apply = compiled(update)
    with torch._dynamo.error_on_graph_break(True):
        ours = updates(built, 2)
    assert distance(ours, updates(build(), 2)) < 1e-4


@pytest.mark.slow
def test_a_plain_model_compiles_its_scaled_matmuls_in_one_graph():
    build = partial(trained, MLP, LAMB, precision="fp8", backend="torch")
    built = build(compile=True)
    with torch._dynamo.error_on_graph_break(True):
        ours = updates(built, 2)
    assert distance(ours, updates(build(), 2)) < 1e-4
