"""Whatever trains in plain PyTorch trains the same in Lockstep: alone, in an ensemble and on two ranks."""

import copy
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from lockstep.core.serialization import deserialize
from lockstep.core.trees import tree_map
from lockstep.core.world import ALONE
from lockstep.data.custom import from_datasets
from lockstep.data.splitting import Holdout
from lockstep.engines.plain import PlainEngine
from lockstep.training.assembly import assemble
from lockstep.training.setup import Job, Setup
from tests.conformance import control_flow, interfaces, parameters, sequences, stateful
from tests.conformance.case import CLASSES
from tests.conformance.plain import PlainLoop
from tests.ranks import on_each
from tests.support import advance, same_bits, snapshot

TOLERANCE = 1e-5
ZOO = sequences.CASES | parameters.CASES | stateful.CASES | control_flow.CASES | interfaces.CASES

each_model = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if case.slow else []) for name, case in ZOO.items()]
)
each_small_model = pytest.mark.parametrize("name", [name for name, case in ZOO.items() if not case.slow])
alone_and_as_ensemble = pytest.mark.parametrize("members", [1, 2], ids=["alone", "ensemble"])
# Members that take turns each have the engine of one model, and only a stack shares and stores its state otherwise.
STACKS_WITH_A_STATE = [name for name, case in (parameters.CASES | stateful.CASES).items() if not case.in_turn]


@cache
def data_of(sample, rank):
    torch.manual_seed(0)
    samples = [(sample(), index % CLASSES) for index in range(37)]
    return from_datasets({"train": samples[:31], "test": samples[31:]}, Path.cwd() / f"data-{rank}", Holdout())


def build(case, members, world=ALONE):
    """Batches have 11, 11 and 9 samples: the ranks get unequal parts, and the fourth step starts a new epoch."""
    data = data_of(case.sample, world.rank)
    jobs = [Job(case.optimizer, seed=7)]
    setup = Setup(model=case.model, data=data, jobs=jobs, output=case.output, batch_size=11, members=range(members))
    return assemble(replace(setup, sync_batchnorm=False), world)  # as the plain loop's ranks do


def relative_error(pairs):
    """Over all tensors together. Where all that is expected is zero, any other value is far off."""
    error = sum((actual - expected).abs().double().square().sum().item() for actual, expected in pairs)
    size = sum(expected.abs().double().square().sum().item() for _, expected in pairs)
    return (error / max(size, 1e-60)) ** 0.5


def member_weights(engine, member):
    """As the plain model's `state_dict` would have them."""
    return {
        key.removesuffix(".serialized"): deserialize(value) if key.endswith(".serialized") else value
        for key, value in snapshot(engine.weights(), member).items()
    }


def update_errors(actual, expected, before, buffer_names):
    """Parameters and buffers count apart, so that neither hides the other. What is not a float must be equal."""
    assert actual.keys() == expected.keys()
    updates = {"parameters": [], "buffers": []}
    unequal = 0
    for key, value in expected.items():
        if not isinstance(value, torch.Tensor):
            unequal += actual[key] != value
            continue
        value = value.to_dense()
        assert (actual[key].shape, actual[key].dtype) == (value.shape, value.dtype), key
        if value.is_floating_point() or value.is_complex():
            start = before[key].to_dense() if key in before and before[key].shape == value.shape else 0
            updates["buffers" if key in buffer_names else "parameters"].append((actual[key] - start, value - start))
        else:
            unequal += not actual[key].equal(value)
    return {kind: relative_error(pairs) for kind, pairs in updates.items()} | {"counters": unequal}


def deviations(world, name, members):
    """Train each member beside its plain loop, and give the errors that are too large. Both evaluate halfway, too."""
    case = ZOO[name]
    training = build(case, members, world)
    if members > 1:  # which take turns only for the known reason
        reason = training.execution.in_turn
        assert case.in_turn in (reason or "the stack is vmapped") if case.in_turn else reason is None
    held_out, _ = training.data.test.take(torch.arange(training.data.test.size))
    whole_batches = training.loader.of_members(range(training.members.setup.size))
    loops = [PlainLoop(case, seed, held_out, world.size if case.by_rank else 1) for seed in training.seeds[0]]
    before = [loop.weights() for loop in loops]

    errors = {}
    for step in range(1, case.steps + 1):
        advance(training, 1, step)
        for k, loop in enumerate(loops):
            loop.step(*whole_batches.batch(step).member(k), step)
        if step not in (case.steps // 2, case.steps):
            continue
        weights = [member_weights(training.engine, k) for k in range(members)]
        predictions = training.engine.predictor()(copy.deepcopy(held_out))
        for k, loop in enumerate(loops):
            found = update_errors(weights[k], loop.weights(), before[k], loop.buffer_names())
            found["predictions"] = relative_error([(predictions[k], loop.predict(held_out))])
            errors |= {(kind, f"member {k}", f"step {step}"): error for kind, error in found.items()}
    return {where: error for where, error in errors.items() if not error <= TOLERANCE}


def changed_by_resuming(world, name, members):
    """Stop halfway and go on in a new training. Give what then differs in any bit from a training that went on."""
    case = ZOO[name]
    half = case.steps // 2
    whole, resumed = build(case, members, world), build(case, members, world)
    advance(whole, half)
    # Only rank 0 writes a checkpoint.
    resumed.engine.load(world.gather(tree_map(torch.clone, whole.engine.state()))[0])

    ends = []
    for training in (whole, resumed):
        advance(training, case.steps - half, half + 1)
        held_out, _ = training.data.test.take(torch.arange(training.data.test.size))
        end = snapshot(training.engine.state() | training.engine.weights())
        ends.append(end | {"predictions": training.engine.predictor()(held_out)})
    assert ends[0].keys() == ends[1].keys()
    return [key for key in ends[0] if not same_bits({key: ends[0][key]}, {key: ends[1][key]})]


@each_model
@alone_and_as_ensemble
def test_updates_and_predictions_equal_the_plain_loops(name, members):
    assert deviations(ALONE, name, members) == {}


@pytest.mark.slow
@each_model
def test_two_ranks_equal_the_plain_loops(name):
    assert on_each(2, deviations, name, 1) == [{}, {}]


@each_small_model
def test_resuming_gives_the_same_bits(name):
    assert changed_by_resuming(ALONE, name, 1) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [*STACKS_WITH_A_STATE, "python_counter"])
def test_an_ensemble_divides_its_batches_and_resumes(name):
    assert on_each(2, deviations, name, 2) == [{}, {}]
    assert changed_by_resuming(ALONE, name, 2) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", stateful.CASES)
def test_resuming_on_two_ranks_gives_the_same_bits(name):
    assert on_each(2, changed_by_resuming, name, 1) == [[], []]


def test_a_zero_gradient_in_place_of_none_is_noticed(monkeypatch):
    collect = PlainEngine._collect

    def filled(engine, gradients):
        for weight in engine._parameters.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return collect(engine, gradients)

    monkeypatch.setattr(PlainEngine, "_collect", filled)
    assert deviations(ALONE, "mixture_of_experts", 1)["parameters", "member 0", "step 4"] > 1000 * TOLERANCE


def test_a_checkpoint_without_the_models_attributes_is_noticed(monkeypatch):
    monkeypatch.setattr("lockstep.engines.plain.load_model_state", lambda *_: None)
    assert "head.weight" in changed_by_resuming(ALONE, "python_counter", 1)
