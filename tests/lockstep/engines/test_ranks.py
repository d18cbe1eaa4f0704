"""The same training on real ranks, under every engine."""

import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lockstep.core.errors import UserError
from lockstep.core.pieces import joined
from lockstep.core.world import ALONE
from lockstep.data.augment import Augmentation
from lockstep.experiments.builders.machine import build_sharding
from lockstep.runs.checkpoints import load_checkpoint
from tests import library
from tests.library import ADAMW, AWKWARD, LAMB, LENET, PLAIN_SGD, VIT, dynamic, images, precision, seeded, trained
from tests.ranks import lead, on_each
from tests.support import (
    MLP,
    ROOT,
    advance,
    config,
    custom,
    distance,
    parity,
    rows,
    run,
    same_bits,
    snapshot,
    updates,
    weights,
)

ENGINES = {
    "DDP": "engine=ddp",
    "FSDP2": "engine=fsdp",
    **{f"ZeRO-{stage}": f"engine=deepspeed engine.zero_stage={stage}" for stage in range(4)},
}
engines = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
# ZeRO-1 and ZeRO-2 hand over the same flat buffer, and ZeRO-0 leaves the tensors whole.
KINDS = ("DDP", "FSDP2", "ZeRO-2", "ZeRO-3")
kinds = pytest.mark.parametrize("engine", [ENGINES[kind] for kind in KINDS], ids=KINDS)
slow = pytest.mark.slow


def under(world, engine, options):
    """Only the sharding comes from a config, which generates DeepSpeed's settings."""
    sizes = f"train.batch_size={options.get('batch_size', 8)} train.accumulate={options.get('accumulate', 1)}"
    shard = build_sharding(config(f"{MLP} {sizes} {engine}"), world)
    return trained(world=world, shard=shard, **{"optimizer": PLAIN_SGD} | options)


def updates_of(world, engine, options, steps):
    return updates(under(world, engine, options), steps)


def state_of(world, engine, options, steps):
    advance(built := under(world, engine, options), steps)
    return snapshot(built.engine.state())


def stored(folder):
    """The tensors of the newest checkpoint, each joined from the ranks' parts."""
    return {name: joined(tensor) for name, tensor in load_checkpoint(Path(folder)).tensors.items()}


def assert_same_update(ranks, engine, **options):
    first, *others = on_each(ranks, updates_of, engine, options, 3)
    assert distance(first, updates(trained(**{"optimizer": PLAIN_SGD} | options | {"accumulate": 1}), 3)) < 1e-5
    assert all(same_bits(first, other) for other in others)


@engines
@pytest.mark.parametrize(("ranks", "size"), [(2, 13), pytest.param(3, 23, marks=slow)], ids=["one-left", "eleven-left"])
def test_the_same_sgd_update_from_the_same_global_batch(engine, ranks, size):
    assert_same_update(ranks, engine, data=images(size), batch_size=12, accumulate=2)


@engines
def test_lamb_clipping_decay_and_the_average_are_exact(engine):
    lamb = partial(LAMB, exclude_bias_and_norm=True, eps=1e-4)
    assert_same_update(2, engine, model=LENET, optimizer=lamb, clip_norm=0.05, ema=0.5)


@slow
@pytest.mark.parametrize(("engine", "clip"), [(ENGINES["ZeRO-2"], None), *((ENGINES[kind], 0.05) for kind in KINDS)])
def test_clipping_off_and_on(engine, clip):
    assert advance(trained(clip_norm=clip), 1)["train/grad_norm"] > 1, "DeepSpeed's default would not bite"
    assert_same_update(2, engine, clip_norm=clip)


@slow
@kinds
@pytest.mark.parametrize("model", [AWKWARD, partial(VIT, checkpointing=True)], ids=["awkward", "vit"])
def test_tied_frozen_unused_and_recomputed_layers(engine, model):
    assert_same_update(2, engine, model=model)


@slow
@pytest.mark.parametrize("engine", ["engine=ddp", "engine=deepspeed", "layout.replicas=2"])
def test_compiled(engine):
    report, _ = on_each(2, parity, f"{MLP} train.compile=true {engine} parity.steps=2")
    assert report.passed, report


def test_an_ensemble_under_ddp():
    assert_same_update(2, "engine=ddp", members=3, data=images(21), augmentation=Augmentation(flip=True, mixup=0.3))


def test_batch_norm_and_dropout_leave_the_ranks_with_one_state():
    noisy = partial(library.MLP, batch_norm=True, dropout=0.3)
    states = on_each(2, state_of, "engine=ddp", {"model": noisy, "optimizer": library.SGD, "data": images(45)}, 6)
    assert same_bits(*states)
    assert states[0]["buffers/hidden.0.norm.running_mean"].any()


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=slow)])
@pytest.mark.parametrize("engine", ["engine=ddp", "engine=fsdp"])
@pytest.mark.parametrize("samples", [1, 23])
def test_evaluation_counts_each_sample_once(ranks, engine, samples):
    base = f"{MLP} data.test_size={samples} train.eval_batch_size=3 train.max_steps=0 data.val_fraction=0.2"
    alone, shared = run(base, "alone"), lead(ranks, run, f"{base} {engine}")
    assert (shared["world_size"], shared["test"]["count"], shared["val"]["count"]) == (ranks, samples, 8)
    assert shared["test"]["per_class"] == alone["test"]["per_class"]
    assert shared["test"]["loss"] == pytest.approx(alone["test"]["loss"], rel=1e-6)


@pytest.mark.parametrize("engine", ["engine=ddp", "engine=deepspeed"])
def test_fp8_scales_follow_the_largest_value_on_any_rank(engine):
    alone = state_of(ALONE, "engine=ddp", {"precision": "fp8"}, 1)["history/amaxes"][0, :, :2, -1]
    for state in on_each(2, state_of, engine, {"precision": "fp8"}, 1):
        torch.testing.assert_close(state["history/amaxes"][0, :, :2, -1], alone)


def overflow_on_the_last_rank(world, engine):
    options = {"optimizer": ADAMW, "precision": precision("fp16", loss_scaling=dynamic(256)), "ema": 0.5}
    built = under(world, engine, options | {"label_smoothing": 0.1})  # so that the loss grows with the targets
    advance(built, 1)
    before, batch = snapshot(built.engine.state()), built.loader.batch(2)
    built.engine.step(batch._replace(targets=batch.targets * (1e6 if world.rank else 1)), 2)
    return before, snapshot(built.engine.state())


@engines
def test_an_overflow_on_one_rank_skips_the_step_on_all(engine):
    for before, after in on_each(2, overflow_on_the_last_rank, engine):
        moved = {name for name in before if not torch.equal(before[name], after[name])}
        assert moved == {"steps", "loss_scale/value", "loss_scale/clean_steps", "loss_scale/overflows"}
        assert after["loss_scale/value"] == 128


def bytes_sent(world):
    built, sent = trained(world=world, precision=precision("fp8", level="O1")), {}
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduced,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as scattered,
    ):
        built.engine.step(built.loader.batch(1), 1)
    for tensor in [call.args[0] for call in (*reduced.call_args_list, *scattered.call_args_list)]:
        sent[tensor.dtype] = sent.get(tensor.dtype, 0) + tensor.numel()
    return sent


def test_a_storage_level_sends_weight_gradients_as_bytes():
    sent, _ = on_each(2, bytes_sent)
    assert sent[torch.uint8] == 128 * 24 + 24 * 4
    assert sent[torch.float32] < 50


@pytest.mark.parametrize("members", [1, 2])
def test_gradients_that_travel_as_bytes_have_parity(members):
    report, _ = on_each(2, parity, f"{MLP} precision=fp8_current precision.level=O1 engine=ddp ensemble.size={members}")
    assert report.passed, report


def test_zero_rounds_each_tensor_as_one_process_would_and_says_so():
    base = f"{MLP} optimizer=adamw precision=fp8 precision.level=O3 train.max_steps=4"
    run(base, "alone")
    lead(2, run, f"{base} engine=deepspeed")
    alone, shared = (stored(name) for name in ("alone", "run"))
    assert {name: (t.dtype, t.shape) for name, t in shared.items()} == {n: (t.dtype, t.shape) for n, t in alone.items()}
    for name, data in shared.items():
        if name.endswith("/data"):  # scaled by the whole tensor's amax, to the top binade of its type
            assert 0.49 < data.float().abs().max() / torch.finfo(data.dtype).max <= 1, name
    assert "stay in this engine's fp32 buffers" in Path("run/train.log").read_text()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((2, "ZeRO-2"), (1, "DDP")),
        pytest.param((2, "ZeRO-2"), (3, "DDP"), marks=slow),
        *(pytest.param((1, "DDP"), (3, engine), marks=slow) for engine in ("ZeRO-0", "ZeRO-2", "ZeRO-3")),
        pytest.param((3, "ZeRO-3"), (2, "FSDP2"), marks=slow),
        pytest.param((3, "FSDP2"), (2, "ZeRO-1"), marks=slow),
    ],
    ids=str,
)
def test_a_checkpoint_resumes_under_any_engine_and_world_size(first, second):
    base = f"{MLP} optimizer=adamw train.epochs=4 train.ema=0.5 train.log_every=1 schedule=cosine"
    run(base, "whole")
    lead(first[0], run, f"{base} {ENGINES[first[1]]} train.max_steps=7")
    assert lead(second[0], run, f"{base} {ENGINES[second[1]]}")["world_size"] == second[0]
    initial = seeded(library.MLP).state_dict()
    resumed, whole = ({name: t - initial[name] for name, t in weights(folder).items()} for folder in ("run", "whole"))
    assert distance(resumed, whole) < 1e-4
    assert [row["step"] for row in rows("run")] == list(range(1, 21))


@slow
@kinds
def test_twenty_steps_equal_seven_and_thirteen_bit_for_bit(engine):
    noisy = "model.dropout=0.2 model.batch_norm=true data.flip=true train.ema=0.9 precision=fp8 precision.level=O3"
    base = f"{MLP} optimizer=adamw train.epochs=4 {noisy} {engine}"
    for overrides, folder in ((base, "whole"), (f"{base} train.max_steps=7", "run"), (base, "run")):
        lead(2, run, overrides, folder)
    assert same_bits(*(stored(name) for name in ("run", "whole")))


@pytest.mark.parametrize("engine", ["engine=ddp", "engine=deepspeed"])
def test_a_divergence_ends_all_ranks_and_names_the_layer(engine):
    found = lead(2, run, f"{custom('BadBackward')} {engine}")
    assert found["status"] == "diverged"
    assert "the gradient that reaches first is not finite" in found["error"]


def cells():
    """Each cell of the manual's table, as its overrides and whether it is said to run. A row's choices take turns."""
    table = (ROOT / "docs/distributed.md").read_text().partition("## What runs where")[2].split("\n\n")[1]
    header, _, *lines = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    assert header[1:] == list(ENGINES)
    for label, *marks in lines:
        choices = re.findall(r"`(.*?)`", label)
        for column, (engine, mark) in enumerate(zip(ENGINES, marks, strict=True)):
            for choice in [choices[column % len(choices)]] if mark == "yes" and "ensemble" not in label else choices:
                yield pytest.param(choice, ENGINES[engine], mark == "yes", id=f"{choice}-{engine}")


@slow
@pytest.mark.parametrize(("choice", "engine", "runs"), list(cells()))
def test_each_cell_of_the_table_has_parity_or_is_refused(choice, engine, runs):
    needs = {"precision.level": "precision=fp8", "optimizer=custom": "optimizer._target_=torch.optim.RMSprop"}
    extra = " ".join(value for key, value in needs.items() if key in choice)
    overrides = f"{MLP} optimizer=adamw train.batch_size=20 {extra} {choice} {engine} parity.steps=2"
    if runs:
        report, _ = on_each(2, parity, overrides)
        assert report.passed, report
    else:
        with pytest.raises(UserError, match="engine=ddp"):
            parity(ALONE, overrides)
