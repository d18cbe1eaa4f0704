"""`precision.rules`, convolutions and stochastic rounding under the engines, and in stored runs."""

import json
from functools import partial
from pathlib import Path

import pytest

from lockstep.precision.recipes import Rule
from tests import support
from tests.library import AWKWARD, LENET, MLP, PLAIN_SGD, precision, trained
from tests.support import advance, distance, run, same_bits, snapshot, summary, updates, weights

pytestmark = pytest.mark.usefixtures("without_pages")

SWITCH = "precision=nvfp4 precision.rules=[{layers:head,precision:fp8},{precision:fp32,passes:[forward],from_step:4}]"


def ruled(name, *rules, **options):
    return precision(name, rules=tuple(map(Rule.parse, rules)), **options)


@pytest.mark.parametrize(
    "options", [{}, {"members": 2}, pytest.param({"members": 2, "compile": True}, marks=pytest.mark.slow)]
)
def test_a_rule_from_a_step_is_the_same_as_changing_the_precision_there(options):
    build = partial(trained, MLP, PLAIN_SGD)
    switching = build(precision=ruled("mxfp4", {"precision": "fp32", "from_step": 3}), **options)
    options = options | {"compile": False}
    before, after = build(precision="mxfp4", **options), build(**options)
    assert distance(updates(switching, 2), updates(before, 2)) < 1e-5
    after.engine.load(after.engine.state() | {f"weights/{n}": w for n, w in switching.engine.weights().items()})
    start, moved = snapshot(switching.engine.weights()), []
    for built in (switching, after):
        advance(built, 2, first=3)
        moved.append({name: weight - start[name] for name, weight in built.engine.weights().items()})
    assert distance(*moved) < 1e-5
    assert switching.coverage.share == pytest.approx(2 / switching.steps)


def test_a_run_with_rules_resumes_and_is_scored_under_those_of_its_last_step(command):
    overrides = f"{support.MLP} {SWITCH}"
    for last in (2, 5, 7):
        then = run(f"{overrides} train.max_steps={last}")["test"]["loss"]
        assert command("evaluate run=run accelerator=cpu output=scores.json")[0] == 0
        assert json.loads(Path("scores.json").read_text())["test"]["loss"] == pytest.approx(then, rel=1e-6)
    run(f"{overrides} train.max_steps=7", "whole")
    assert same_bits(weights("run"), weights("whole"))
    assert summary("run")["precision"]["coverage"] == pytest.approx(1 - (4 / 7) * (128 + 4) / (2 * 128 + 3 * 4))


@pytest.mark.parametrize(
    ("model", "convolutions"), [(LENET, True), (AWKWARD, False)], ids=["convolutions", "attention"]
)
@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_a_vmapped_member_equals_its_solo_run(model, convolutions, name):
    build = partial(trained, model, PLAIN_SGD, precision=precision(name, convolutions=convolutions))
    stack, alone = build(members=2), updates(build(members=range(1, 2)), 3)
    assert (stack.execution.in_turn, stack.coverage.share) == (None, 1)
    assert distance(snapshot(updates(stack, 3), slice(1, 2)), alone) < 1e-5
    assert distance(updates(build(members=range(1, 2), precision="fp32"), 3), alone) > 0.01


def test_stochastic_rounding_changes_with_the_seed_and_the_step_and_with_nothing_else():
    def gradient(seed, step):
        built = trained(MLP, PLAIN_SGD, precision="nvfp4", seed=seed)
        built.engine.load(built.engine.state() | {name: t for name, t in start.items() if name.startswith("weights/")})
        built.engine.step(batch, step)
        return built.engine.weights()

    first = trained(MLP)
    start, batch = first.engine.state(), first.loader.batch(1)
    usual = gradient(0, 1)
    assert [same_bits(gradient(*key), usual) for key in ((0, 1), (1, 1), (0, 2))] == [True, False, False]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("precision.rules=[{precision:fp4}]", "Nearest: precision.rules.0.precision=nvfp4"),
        ("precision.rules=[{layers:head}]", "needs a precision"),
        ("precision.rules=[{layers:tail,precision:fp32}]", "matches no converted layer"),
        ("precision.rules=[{precision:fp32}] precision.level=O1", "one recipe"),
    ],
)
def test_a_bad_rule_gets_a_short_error(command, overrides, message):
    status, said = command(f"train {support.MLP} precision=fp8 {overrides} output_dir=run")
    assert (status, message in said) == (2, True), said
