"""The commands on models, data, losses and optimizers that are not ours."""

import csv
import json
import math
import re
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import schedulefree
import torch
import torch.nn.functional as F

from lockstep.core.errors import UserError
from lockstep.core.world import ALONE
from lockstep.experiments.builders import build
from lockstep.experiments.running.jobs import run_together
from tests.experiments import users_code
from tests.ranks import lead, on_each
from tests.support import (
    MLP,
    TINY_DATA,
    config,
    distance,
    job,
    parity,
    plain_model,
    run,
    same_bits,
    training,
    updates,
    weights,
)

pytestmark = pytest.mark.usefixtures("without_pages")

CODE = "tests.experiments.users_code"
IMBALANCED = f"data=custom data._target_={CODE}.Imbalanced model=mlp train.batch_size=32"
SENTENCES = f"data=custom data._target_={CODE}.Sentences model=custom model._target_={CODE}.Pooled train.epochs=2"
OWN_OPTIMIZER = f"{MLP} optimizer=custom optimizer.lr=0.05 optimizer._target_="


def model(name):
    return f"{TINY_DATA} model=custom model._target_={CODE}.{name} train.epochs=3"


def log(folder="run"):
    return Path(folder, "train.log").read_text()


def plain_loop(overrides, steps, make_optimizer=None, loss=F.cross_entropy, factor=lambda _: 1):
    """The update of a plain loop on the uncut batches."""
    loader, network = training(f"{overrides} ensemble.size=1").loader, plain_model(overrides)
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    optimizer = make_optimizer(network) if make_optimizer else torch.optim.SGD(network.parameters(), 0.02, 0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    getattr(optimizer, "train", bool)()
    for step in range(1, steps + 1):

        def closure(batch=loader.batch(step).member(0)):  # noqa: B008
            optimizer.zero_grad()
            value = loss(network(batch[0]), batch[1])
            value.backward()
            return value

        optimizer.step(closure)
        scheduler.step()
    getattr(optimizer, "eval", bool)()
    return {name: tensor - before[name] for name, tensor in network.state_dict().items()}


def first_members_update(world, overrides, steps):
    return {name: rows[0] for name, rows in updates(build([config(overrides)], world), steps).items()}


@pytest.mark.parametrize(
    "options", ["", "ensemble.size=2", "precision=fp8", "precision=fp8 precision.level=O1", "layout.replicas=2"]
)
def test_layers_that_only_some_batches_reach_all_train(options):
    built = training(f"{model('SkipsBlocks')} {options}")
    assert built.members.info.unreached, "the trial pass must miss some"
    assert all(change.flatten(1).any(1).all() for change in updates(built, 10).values())
    assert not built.execution.network.unconverted


@pytest.mark.parametrize("engine", ["fsdp", "deepspeed", "deepspeed engine.zero_stage=3"])
def test_a_sharding_library_leaves_a_skipped_layer_alone(engine):
    base = f"{model('SkipsBlocks')} optimizer=adamw optimizer.eps=1e-4"
    assert distance(updates(training(f"{base} engine={engine}"), 6), updates(training(base), 6)) < 1e-5


def refusal(world, overrides):
    with pytest.raises(UserError) as raised:
        updates(build([config(overrides)], world), 6)
    return str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "deepspeed", "deepspeed engine.zero_stage=3"])
def test_ranks_that_shard_and_call_different_layers_are_stopped(engine):
    assert all("engine=ddp" in said for said in on_each(2, refusal, f"{model('SkipsBlocks')} engine={engine}"))


def test_the_user_says_which_output_counts_where_training_has_more_than_evaluation():
    with pytest.raises(UserError, match=r"2 outputs in training, and one in evaluation.*model\.output=0"):
        run(model("SideHead"))
    assert run(f"{model('SideHead')} model.output=0")["test"]["accuracy"] > 0.8  # of four classes
    assert torch.equal(weights("run")["side.weight"], plain_model(model("SideHead")).side.weight)
    assert "no gradient to side" in log()


@pytest.mark.parametrize("options", ["", "ensemble.size=2", "precision=fp8 precision.level=O1", "engine=fsdp"])
def test_a_buffer_that_is_assigned_is_saved_with_its_last_value(options):
    overrides = f"{TINY_DATA} model=custom model._target_={CODE}.TracksItsInput train.max_steps=3 {options}"
    run(overrides)
    expected = training(overrides).loader.batch(3).inputs.flatten(1).mean(1)
    torch.testing.assert_close(weights("run")["last_mean"].flatten(), expected)


@pytest.mark.parametrize("options", ["", "ensemble.size=2", "precision=fp8 precision.level=O1"])
def test_evaluation_leaves_no_trace_in_a_buffer(options):
    run(f"{model('Observing')} {options}", "quiet")
    run(f"{model('Observing')} {options} train.eval_every=1")
    assert same_bits(weights("run"), weights("quiet"))


@pytest.mark.parametrize("name", ["HooksItselfLate", "UnfreezesOnce"])
@pytest.mark.parametrize("options", ["", "precision=fp8 train.log_every=1"])
def test_what_a_model_does_to_itself_once_holds_after_a_resume(name, options):
    base = f"{model(name)} {options}"
    for overrides, folder in ((base, "whole"), (f"{base} train.max_steps=4", "run"), (base, "run")):
        run(overrides, folder)
    assert same_bits(weights("run"), weights("whole"))


@pytest.mark.parametrize("options", ["", "ensemble.size=2", "layout.replicas=2"])
def test_a_stored_model_has_the_attributes_and_buffers_that_it_was_scored_with(options, command):
    overrides = f"{model('Annealing')} {options}"
    loss, test = run(overrides)["test"]["loss"], training(overrides).data.test
    assert command("evaluate run=run allow_custom=true output=scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["test"]["loss"] == pytest.approx(loss, rel=1e-5)
    np.save("test.npy", test.inputs)
    assert command("predict run=run input=test.npy output=out.csv allow_custom=true")[0] == 0
    p = [float(row[f"p_{label}"]) for row, label in zip(table("out.csv"), test.labels.tolist(), strict=True)]
    assert -np.log(p).mean() == pytest.approx(loss, rel=1e-4)


def test_the_extra_pass_of_a_logging_step_leaves_no_hook_behind():
    run(f"{model('HooksItselfLate')} precision=fp8", "quiet")
    run(f"{model('HooksItselfLate')} precision=fp8 train.log_every=1")
    assert same_bits(weights("run"), weights("quiet"))


def test_a_storage_level_refuses_a_weight_that_is_unfrozen_later():
    with pytest.raises(UserError, match=r"has unfrozen 1\.weight"):
        run(f"{model('UnfreezesOnce')} precision=fp8 precision.level=O1")


def test_a_dataset_without_labels_trains_and_is_drawn_anew():
    run(f"data=custom data._target_={CODE}.Noisy model=custom model._target_={CODE}.Autoencoder model.output=0")
    assert "training reads each anew" in log()


def test_members_that_vmap_cannot_take_say_so_once_and_equal_their_solo_runs():
    assert run(f"{model('Lstm')} ensemble.size=3")["status"] == "finished"
    assert log().count("The members take turns: ") == 1
    run(f"{model('Lstm')} ensemble.size=3 ensemble.member=2", "alone")
    assert same_bits({name: rows[2] for name, rows in weights("run").items()}, weights("alone"))


@pytest.mark.parametrize("precision", ["bf16", "fp16_o2"])
def test_torchs_encoder_trains_in_a_stack_in_16_bits(precision):
    base = f"{model('TorchsEncoder')} ensemble.size=2"
    built = training(f"{base} precision={precision}" + " precision.loss_scale=64" * (precision != "bf16"))
    assert built.execution.in_turn is None
    assert 0 < distance(updates(built, 2), updates(training(base), 2)) < 0.05


def test_evaluation_does_not_get_round_a_converted_layer():
    built = [
        training(f"{model('TorchsEncoder')} {own}") for own in ("", "precision=mxfp4 precision.include=[encoder.*]")
    ]
    exact, rounded = (each.engine.predictor()(each.loader.batch(1).inputs[0]) for each in built)
    assert distance(rounded, exact) > 1e-3


@pytest.mark.parametrize("options", ["", "ensemble.size=2", "layout.replicas=2", "engine=fsdp"])
def test_a_frozen_backbone_stays_in_evaluation_mode(options):
    run(f"{model('FrozenBackbone')} train.eval_every=2 {options}")
    assert not weights("run")["0.2.running_mean"].any()
    assert weights("run")["1.running_mean"].any()
    assert "are frozen, and stay in evaluation mode: 0." in log()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (model("FailsInEvaluation"), "fails in evaluation .* 'undefined'"),
        (
            f"{model('FailsInEvaluation')} +model.only_on_one=true train.eval_batch_size=19",
            "for 1 sample in evaluation",
        ),
        (model("Unsavable"), "No checkpoint could hold the object"),
    ],
)
def test_what_would_fail_after_the_last_step_fails_before_the_first(overrides, message):
    with pytest.raises(UserError, match=message):
        run(overrides)
    assert not Path("run").exists()


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize(
    ("target", "make"),
    [
        (f"{CODE}.groups_of", partial(users_code.groups_of, lr=0.05)),
        (f"{CODE}.freezing", partial(users_code.freezing, lr=0.05)),
        (f"{CODE}.by_name", lambda network: users_code.by_name(list(network.named_parameters()), 0.05)),
        ("torch.optim.Adafactor", lambda network: torch.optim.Adafactor(network.parameters(), 0.05)),
        ("torch.optim.LBFGS +optimizer.max_iter=2", lambda network: torch.optim.LBFGS(network.parameters(), 0.05, 2)),
        ("schedulefree.SGDScheduleFree", lambda network: schedulefree.SGDScheduleFree(network.parameters(), 0.05)),
    ],
    ids=["groups", "freezing", "by-name", "adafactor", "closure", "train-and-eval"],
)
def test_an_optimizer_keeps_its_groups_under_a_schedule(target, make, members):
    overrides = f"{OWN_OPTIMIZER}{target} schedule=linear train.epochs=2 ensemble.size={members}"
    expected = plain_loop(overrides, 6, make, factor=lambda done: 1 - done / 10)
    assert distance(first_members_update(ALONE, overrides, 6), expected) < 1e-5


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize(
    "target", ["schedulefree.AdamWScheduleFree", "tests.custom_models.Forgetful", f"{CODE}.by_name"]
)
def test_any_optimizer_resumes_bit_for_bit_whenever_it_is_evaluated(target, members):
    base = f"{OWN_OPTIMIZER}{target} train.epochs=2 schedule=cosine ensemble.size={members}"
    for overrides, folder in ((base, "whole"), (f"{base} train.max_steps=4 train.eval_every=1", "run"), (base, "run")):
        run(overrides, folder)
    assert same_bits(weights("run"), weights("whole"))


@pytest.mark.parametrize("target", [f"{CODE}.groups_of", f"{CODE}.by_name"])
def test_jobs_with_an_optimizer_of_ones_own_fuse(target):
    jobs = [f"{OWN_OPTIMIZER}{target} train.epochs=1 optimizer.lr={lr}" for lr in (0.01, 0.03)]
    run_together([job(overrides, k) for k, overrides in enumerate(jobs)])
    assert "2 members in one vmapped step" in log("1")
    run(jobs[1], "alone")
    start = plain_model(MLP).state_dict()
    assert distance(*({name: t - start[name] for name, t in weights(of).items()} for of in ("1", "alone"))) < 1e-5


WEIGHTS = torch.tensor([1.0, 7.0])
COUNTED = {
    "class": ("loss._target_=torch.nn.CrossEntropyLoss +loss.weight=[1,7]", partial(F.cross_entropy, weight=WEIGHTS)),
    "function": ("loss._target_=torch.nn.functional.cross_entropy +loss.weight=[1,7]", users_code.weighted_mean),
    "pair": (f"loss._target_={CODE}.weighted_pair", users_code.weighted_mean),
    "ignored": ("+data.labels=ignored", F.cross_entropy),
    "both": (
        "+data.labels=ignored loss._target_=torch.nn.CrossEntropyLoss +loss.weight=[1,7]",
        users_code.weighted_mean,
    ),
}


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, "train.accumulate=16"),
        (1, "train.accumulate=4 ensemble.size=2"),
        (1, "layout.replicas=4"),
        (2, "train.accumulate=2"),
        pytest.param(2, "ensemble.size=2", marks=pytest.mark.slow),
        pytest.param(2, "engine=fsdp", marks=pytest.mark.slow),
        pytest.param(2, "engine=deepspeed train.accumulate=2", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("case", COUNTED)
def test_class_weights_and_ignored_labels_add_up_exactly(case, ranks, options):
    overrides, loss = COUNTED[case]
    update, *_ = on_each(ranks, first_members_update, f"{IMBALANCED} {overrides} {options}", 3)
    assert distance(update, plain_loop(f"{IMBALANCED} {overrides}", 3, loss=loss)) < 1e-5


def test_ignored_labels_are_smoothed_as_torch_does_and_are_not_scored():
    overrides = f"{IMBALANCED} +data.labels=ignored"
    expected = plain_loop(overrides, 3, loss=partial(F.cross_entropy, label_smoothing=0.2))
    ours = first_members_update(ALONE, f"{overrides} train.label_smoothing=0.2 train.accumulate=4", 3)
    assert distance(ours, expected) < 1e-5
    assert run(overrides)["test"]["count"] == (training(overrides).data.test.labels != -100).sum() < 40


@pytest.mark.parametrize(("ranks", "options"), [(1, "train.accumulate=8"), (1, "layout.replicas=2"), (2, "")])
def test_a_loss_that_cannot_be_split_stops_and_breaks_parity(ranks, options):
    overrides = f"{IMBALANCED} loss._target_={CODE}.weighted_mean {options} train.max_steps=1"
    assert all(
        re.search("weighted_mean cannot be split.*split_loss=true", said) for said in on_each(ranks, refusal, overrides)
    )
    assert lead(ranks, run, f"{overrides} train.split_loss=true")["status"] == "finished"
    assert not on_each(ranks, parity, overrides)[0].passed
    exact = overrides.replace("weighted_mean", "weighted_pair")
    assert lead(ranks, run, exact, "exact")["status"] == "finished"
    assert on_each(ranks, parity, exact)[0].passed


def test_nor_can_a_models_own_loss_that_compares_samples():
    overrides = f"data=described model=custom model._target_={CODE}.Contrastive train.batch_size=8 train.accumulate=2"
    assert "The model's own loss cannot be split" in refusal(ALONE, overrides)
    assert parity(ALONE, overrides).first.name == "the uncut batch"
    assert run("model=gemm train.accumulate=2 train.max_steps=1")["status"] == "finished"


def test_ids_stay_integers_in_16_bits():
    overrides = f"data=custom data._target_={CODE}.LargeIds model=custom model._target_={CODE}.Lookup"
    assert run(f"{overrides} precision=fp16_o2 optimizer=adam optimizer.lr=0.3")["test"]["accuracy"] == 1


@pytest.mark.slow
def test_named_inputs_go_through_parity_prediction_and_export(command):
    assert parity(ALONE, f"{SENTENCES} ensemble.size=2 train.accumulate=2").passed
    run(SENTENCES)
    samples = torch.utils.data.default_collate([users_code.Sentences()[n] for n in range(7)])
    del samples["label"]
    network = users_code.Pooled(2)
    network.load_state_dict(weights("run"))
    expected = network(**samples)["logits"].softmax(-1).detach()

    np.savez("new.npz", **samples)
    assert command("predict run=run input=new.npz output=out.csv allow_custom=true")[0] == 0
    assert [float(row["p_1"]) for row in table("out.csv")] == pytest.approx(expected[:, 1].tolist(), rel=1e-5)
    np.savez("wrong.npz", **samples | {"ids": samples["ids"] + 0.5})
    assert "not int64" in command("predict run=run input=wrong.npz output=out.csv allow_custom=true")[1]

    for file in ("model.pt2", "model.onnx"):
        status, said = command(f"export run=run output={file} allow_custom=true")
        assert status == 0, said
    order = [each["path"][0] for each in json.loads(Path("model.pt2.json").read_text())["inputs"]]
    torch.testing.assert_close(torch.export.load("model.pt2").module()(*map(samples.get, order)), expected)
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, {k: t.numpy() for k, t in samples.items()})
    torch.testing.assert_close(torch.from_numpy(found), expected)


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_labels_of_0_and_1_are_not_standardised_for_a_binary_loss(command):
    overrides = f"{IMBALANCED} +data.labels=floats loss._target_=torch.nn.BCEWithLogitsLoss +loss.pos_weight=3"
    with pytest.raises(UserError, match="task=binary"):
        run(overrides)
    overrides += " task=binary train.accumulate=2"

    def loss(outputs, targets):
        return F.binary_cross_entropy_with_logits(outputs[:, 0], targets, pos_weight=torch.tensor(3.0))

    assert distance(first_members_update(ALONE, overrides, 3), plain_loop(overrides, 3, loss=loss)) < 1e-5
    scores, test = run(overrides)["test"], training(overrides).data.test
    np.save("test.npy", test.inputs)
    assert command("predict run=run input=test.npy output=out.csv")[0] == 0
    p = torch.tensor([float(row["p_1"]) for row in table("out.csv")])
    assert scores["loss"] == pytest.approx(F.binary_cross_entropy(p, test.labels.float()).item(), rel=1e-4)
    assert scores["accuracy"] == pytest.approx(((p > 0.5) == test.labels).float().mean().item())
    assert scores["accuracy"] > 0.85


@pytest.mark.parametrize(
    ("overrides", "loss"),
    [
        ("+data.labels=several loss._target_=torch.nn.BCEWithLogitsLoss", F.binary_cross_entropy_with_logits),
        (f"+data.labels=counts loss._target_={CODE}.poisson task=custom", users_code.poisson),
    ],
)
def test_other_labels_reach_the_loss_as_they_are(overrides, loss, command):
    overrides = f"{IMBALANCED} {overrides} train.accumulate=2 train.eval_batch_size=7"
    assert distance(first_members_update(ALONE, overrides, 3), plain_loop(overrides, 3, loss=loss)) < 1e-5
    scores, test = run(overrides)["test"], training(overrides).data.test
    np.save("test.npy", test.inputs)
    assert command("predict run=run input=test.npy output=out.csv")[0] == 0
    outputs = torch.tensor([[float(value) for value in list(row.values())[1:]] for row in table("out.csv")])
    assert scores["loss"] == pytest.approx(loss(outputs, test.labels).item(), rel=1e-5)
    assert command("evaluate run=run allow_custom=true output=scores.json")[0] == 0
    assert math.isclose(json.loads(Path("scores.json").read_text())["test"]["loss"], scores["loss"], rel_tol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{IMBALANCED} +data.labels=several", r"Labels shaped \[3\] have no built-in loss"),
        (f"{IMBALANCED} +data.labels=counts loss._target_=torch.nn.PoissonNLLLoss", "task=custom"),
        (f"{IMBALANCED} loss._target_=torch.nn.BCEWithLogitsLoss", "add task=binary"),
        (f"{IMBALANCED} loss._target_=torch.nn.BCELoss task=binary", "fails on raw scores"),
        (f"{IMBALANCED} loss._target_=torch.nn.CrossEntropyLoss +loss.weight=[a,b]", "list of numbers"),
        (f"{IMBALANCED} +data.labels=ignored data.mixup=0.2", "-100"),
        (f"{MLP} loss._target_={CODE}.RunningCentre", "its centre changes from call to call"),
        (f"data=custom data._target_={CODE}.Noisy model=custom model._target_={CODE}.Autoencoder", "which is its loss"),
        (f"{MLP} task=binary", "has 4 classes"),
        (f"{SENTENCES} data.mixup=0.2", "cannot blend"),
        (f"{SENTENCES} model._target_={CODE}.Lookup", "The model fails on mask of bool"),
        (f"{model('Lstm')} model.output=1", "picks nothing"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(UserError, match=message):
        training(overrides)
