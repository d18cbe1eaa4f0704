"""Converted models in training: which layers, their state, and what is said about them."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from lockstep.core.errors import UserError
from lockstep.experiments.builders.precisions import build_precision
from lockstep.experiments.config.composition import choices
from lockstep.precision import UNQUANTIZED, Cast
from lockstep.precision.delayed import Window
from lockstep.precision.formats import E2M1, INT4, INT8
from lockstep.precision.half import Half, LossScaling
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import RECIPES
from tests import support
from tests.custom_models import NoLinear
from tests.library import (
    ADAM,
    ADAMW,
    AWKWARD,
    BLOCKS,
    CLASSES,
    LENET,
    MLP,
    PLAIN_SGD,
    PRECISIONS,
    VIT,
    dynamic,
    precision,
    trained,
)
from tests.lockstep.precision.layer import varied
from tests.support import advance, config, custom, distance, facts, rows, run, same_bits, updates, weights

QUANTIZED = list(RECIPES)
VARIED = {
    "fp16 precision.initial_scale=256": precision("fp16", loss_scaling=dynamic(256)),
    "fp8 precision.around=fp16 precision.level=O3 precision.history=5": precision(
        "fp8", around="fp16", level="O3", window=Window(5)
    ),
    "mxfp4 precision.stochastic_rounding=false precision.loss_scale=64": precision(
        "mxfp4", recipe=varied("mxfp4", stochastic=False), loss_scaling=LossScaling(64)
    ),
    "int4_weights precision.group_size=8": precision(
        "int4_weights",
        recipe=replace(RECIPES["int4_weights"], forward=(UNQUANTIZED, Cast(INT4, (1, 8), "full_range"))),
    ),
    "mxfp8 precision.scale_rule=mx_floor": precision("mxfp8", recipe=varied("mxfp8", scale="mx_floor")),
}


@pytest.mark.parametrize("choice", [*(name for name in choices("precision") if name != "custom"), *VARIED])
def test_a_config_means_the_precision_that_is_tested_under_its_name(choice):
    built = build_precision(config(f"optimizer=adamw precision={choice}"), torch.device("cpu"), stacked=False)
    assert built == (PRECISIONS | VARIED)[choice]


def layers(overrides):
    return facts(overrides)["precision"]["layers"]


def test_the_vit_converts_its_blocks_and_other_models_every_layer():
    four = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    assert layers(f"{support.VIT} precision=fp8") == [f"blocks.{block}.{name}" for block in (0, 1) for name in four]
    assert layers(f"{support.LENET} precision=fp8") == ["conv1", "conv2", "fc1", "fc2"]
    patterns = "precision.include=[*.fc1,head] precision.exclude=[blocks.0.*]"
    assert layers(f"{support.VIT} precision=fp8 {patterns}") == ["blocks.1.mlp.fc1", "head"]


def test_a_layer_that_is_never_called_is_converted_and_so_is_attention():
    network = trained(AWKWARD, precision="fp8").execution.network
    linear = ["frozen", "twice", "tied", "unused", "head"]
    assert {*network.layers} == {*linear, "attention.in_proj", "attention.out_proj"}
    assert list(trained(AWKWARD, precision=precision("fp8", linear_only=True)).execution.network.layers) == linear


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (partial(NoLinear, CLASSES), {"convolutions": False}, "converts no layer"),
        (LENET, {"exclude": ("*",)}, "converts no layer"),
        (LENET, {"exclude": ("fc_2",)}, "matches no layer with a weight matrix. Nearest: fc2"),
        (AWKWARD, {"level": "O1"}, "twice, which is used more than once"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(UserError, match=message):
        trained(model, precision=precision("fp8", **options))


@pytest.mark.parametrize(
    ("name", "level", "backend"),
    [*((name, None, "auto") for name in QUANTIZED), ("fp8", "O3", "auto"), ("fp8", None, "torch")],
)
def test_activation_checkpointing_changes_neither_gradients_nor_history(name, level, backend):
    states = []
    for checkpointing in (False, True):
        model = partial(VIT, dropout=0.1, checkpointing=checkpointing)
        built = trained(model, ADAMW, precision=precision(name, level=level, include=BLOCKS), backend=backend)
        advance(built, 3)
        states.append(built.engine.state())
    assert same_bits(*states)


def test_accumulation_records_one_amax_a_step_and_it_is_the_largest():
    states = []
    for accumulate in (1, 4):
        built = trained(MLP, PLAIN_SGD, precision=precision("fp8", window=Window(5)), accumulate=accumulate)
        state = built.engine.state()  # without a history, each micro-batch would have scales of its own
        built.engine.load(state | {"history/scales": torch.ones_like(state["history/scales"])})
        advance(built, 3)
        states.append(built.engine.state()["history/amaxes"])
    assert states[1].dtype == torch.float32
    assert (states[1] > 0).all(dim=(0, 1, 2)).tolist() == [False, False, True, True, True]
    torch.testing.assert_close(states[1], states[0], rtol=1e-5, atol=0)


@pytest.mark.parametrize("members", [1, 2])
def test_a_layer_called_twice_records_the_larger_amax_and_not_the_sum(members):
    built = trained(AWKWARD, members=members, precision="fp8")
    weight = built.engine.weights()["twice.weight"][0].abs().max()
    advance(built, 1)
    assert built.engine.state()["history/amaxes"][0, 1, 1, -1] == weight


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_recipe_is_as_far_from_fp32_as_its_bits_say(name):
    build = partial(trained, partial(MLP, activation="tanh"), PLAIN_SGD)
    error = distance(updates(build(precision=name), 5), updates(build(), 5))
    least, most = {E2M1: (0.05, 0.35), INT4: (0.02, 0.2), INT8: (0.002, 0.02)}.get(
        RECIPES[name].forward[1].format, (0.01, 0.12)
    )
    assert least < error < most


@pytest.mark.parametrize("members", [1, 2])
def test_health_is_logged_for_each_layer_and_role_and_weights_keep_their_names(members):
    result = run(f"{support.LENET} precision=fp8 train.max_steps=4 train.log_every=2 ensemble.size={members}")
    assert (result["precision"]["backend"], result["precision"]["around"]) == ("emulated", "fp32")
    row = rows("run")[-1]
    assert sum(key.startswith("fp8/") for key in row) == 4 * 3 * 5
    # Three mantissa bits give about 31 dB, and two about 25.
    assert 28 < row["fp8/fc1/weight/snr_db"] < 34
    assert 21 < row["fp8/fc1/gradient/snr_db"] < 28
    assert 300 < row["fp8/fc1/weight/amax"] * row["fp8/fc1/weight/scale"] < 500
    run(f"{support.LENET} train.max_steps=0", "plain")
    assert weights("run").keys() == weights("plain").keys()


@pytest.mark.parametrize("members", [1, 2])
def test_a_divergence_names_the_first_layer_that_went_wrong(members):
    backward = run(f"{custom('BadBackward')} ensemble.size={members}", "backward")
    assert "step 1: the gradient that reaches first is not finite" in backward["error"]

    built = trained(VIT, ADAMW, members, precision=precision("fp8", around="fp16", include=BLOCKS))
    state = {name: tensor.clone() for name, tensor in built.engine.state().items()}
    state["weights/blocks.1.mlp.fc1.bias"][-1, 0] = 1e5  # finite, but not in fp16
    built.engine.load(state)
    advance(built, 1)
    assert built.engine.diverged_at().tolist() == [0, 1][-members:]
    assert (
        built.engine.find_nonfinite(members - 1, built.loader.batch(1), 1)
        == "the output of blocks.1.mlp.fc1 is not finite"
    )


@pytest.mark.parametrize(
    ("capability", "name", "stacked", "real"),
    [
        ((9, 0), "fp8", False, True),
        ((8, 9), "fp8_current", False, True),
        ((9, 0), "fp8_rowwise", False, True),
        ((8, 9), "fp8_rowwise", False, False),
        ((8, 0), "fp8", False, False),
        ((9, 0), "fp8", True, False),
        ((9, 0), "mxfp8", False, False),
        ((10, 0), "mxfp8", False, True),
        ((9, 0), "fp8_blockwise", False, True),
        ((10, 0), "fp8_blockwise", False, False),
        ((10, 0), "nvfp4", False, False),
    ],
)
def test_auto_emulates_with_a_reason_exactly_where_the_named_back_end_refuses(
    capability, name, stacked, real, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr("lockstep.precision.matmuls._HAS_BLOCKWISE", True)
    wanted, gpu = Precision(Half(torch.bfloat16), RECIPES[name]), torch.device("cuda")
    auto = wanted.on(gpu, "auto", stacked)
    assert (auto.backend, bool(auto.reason), auto.half.emulated) == ("torch" if real else "emulated", not real, False)
    if real:
        assert wanted.on(gpu, "torch", stacked).backend == "torch"
    else:
        with pytest.raises(UserError, match=auto.reason):
            wanted.on(gpu, "torch", stacked)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "members"),
    [
        pytest.param(precision("fp8", "fp16_o2", "O3", loss_scaling=LossScaling(64)), 2, id="O3"),
        ("nvfp4", 2),
        ("bf16", 1),
    ],
)
def test_compiled_training_rounds_as_eager_training_does(chosen, members):
    build = partial(trained, MLP, partial(ADAM, eps=1, lr=1), members)
    eager, compiled = (updates(build(precision=chosen, compile=choice), 2) for choice in (False, True))
    assert distance(compiled, eager) < distance(updates(build(), 2), eager) / 10
