"""Freezing, parameter groups, class weights, starting weights and their normalisation."""

import json
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from sklearn.utils.class_weight import compute_class_weight
from torch import nn

from lockstep.core.errors import UserError
from lockstep.core.randomness import member_seed
from lockstep.core.world import ALONE
from lockstep.experiments.builders import build
from lockstep.experiments.builders.starting_weights import StartingWeights
from lockstep.launch.stacks import plan
from lockstep.modules.modes import freeze, frozen_modules
from lockstep.runs.folder import RunFolder
from tests.experiments.tuning_code import Net
from tests.ranks import on_each
from tests.support import MLP, TINY_DATA, config, distance, parity, run, same_bits, training, updates, weights

pytestmark = pytest.mark.usefixtures("without_pages")

CODE = "tests.experiments.tuning_code"
NET = f"data=custom data._target_={CODE}.rare model=custom model._target_={CODE}.Net train.batch_size=12"
GROUPS = "optimizer.groups=[{match:*,lr_scale:0.1},{match:head,lr_scale:1},{match:*.bias,weight_decay:0}]"
TUNED = f"{NET} model.freeze=[stem] {GROUPS} train.class_weights=balanced train.drop_last=true"
ADAMW = "optimizer=adamw optimizer.lr=0.01 optimizer.weight_decay=0.5"
STEPS = 6  # past the end of an epoch


def plain_updates(built, create, member=0):
    torch.manual_seed(member_seed(0, member))
    model = Net(3)
    model.stem.requires_grad_(False).eval()
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    groups = [
        {"params": [layer.weight if is_weight else layer.bias], "lr": rate, "weight_decay": 0.5 * is_weight}
        for layer, rate in ((model.body, 0.001), (model.head, 0.01))
        for is_weight in (True, False)
    ]
    optimizer = create(groups)
    balanced = compute_class_weight("balanced", classes=np.arange(3), y=built.data.train.labels.numpy())
    for step in range(1, STEPS + 1):
        inputs, targets = built.loader.batch(step).member(member)
        assert len(targets) == 12
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets, torch.tensor(balanced).float()).backward()
        optimizer.step()
    return {name: tensor - start[name] for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("how", ["", "train.accumulate=3", "ensemble.size=2", "layout.replicas=4"])
@pytest.mark.parametrize(
    ("optimizer", "create"),
    [
        (ADAMW, torch.optim.AdamW),
        ("optimizer=sgd optimizer.lr=0.01 optimizer.weight_decay=0.5 optimizer.momentum=0", torch.optim.SGD),
        (
            "optimizer=custom optimizer._target_=torch.optim.RMSprop optimizer.lr=0.01 +optimizer.weight_decay=0.5",
            torch.optim.RMSprop,
        ),
    ],
)
def test_fine_tuning_follows_a_plain_loop(optimizer, create, how):
    built = training(f"{TUNED} {optimizer} {how}")
    assert not built.execution.in_turn
    last = {name: rows[-1] for name, rows in updates(built, STEPS).items()}
    assert distance(last, plain_updates(built, create, member=len(built.seeds[0]) - 1)) < 1e-4
    assert [name for name, update in last.items() if name.startswith("stem") and update.any()] == []


def updates_on_a_rank(world, overrides):
    return updates(build([config(overrides)], world), STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "deepspeed"])
def test_so_does_it_on_two_ranks(engine):
    actual, _ = on_each(2, updates_on_a_rank, f"{TUNED} {ADAMW} engine={engine}")
    expected = plain_updates(training(f"{TUNED} {ADAMW}"), torch.optim.AdamW)
    assert distance({name: rows[0] for name, rows in actual.items()}, expected) < 1e-4


def test_jobs_that_differ_in_a_groups_numbers_share_a_stack():
    jobs = [f"{TUNED} {ADAMW}".replace("lr_scale:0.1", f"lr_scale:{scale}") for scale in (1, 0.1)]
    jobs[0] += " train.label_smoothing=0.2"  # which gives the other job its labels as probabilities
    other = jobs[1].replace("match:head", "match:body")
    assert plan([config(f"{job} launcher=fused").plain() for job in (*jobs, other)]) == [[0, 1], [2]]
    stack = training(*jobs)
    assert not stack.execution.in_turn
    together = updates(stack, STEPS)
    for k, job in enumerate(jobs):
        assert (
            distance({name: rows[k : k + 1] for name, rows in together.items()}, updates(training(job), STEPS)) < 1e-4
        )


@pytest.mark.parametrize("optimizer", ["lamb", "muon"])
def test_parity_follows(optimizer):
    assert parity(ALONE, f"{TUNED} optimizer={optimizer} parity.steps=2").passed


def test_a_groups_decay_spares_the_vectors_that_are_excluded():
    built = training(
        f"{NET} {ADAMW} optimizer.exclude_bias_and_norm=true optimizer.groups=[{{match:head,weight_decay:2}}]"
    )
    model = built.members.models.create(0)
    groups = built.members.optimizer(0, model).optimizer.param_groups
    decays = {weight: group["weight_decay"] for group in groups for weight in group["params"]}
    assert [decays[weight] for weight in (model.body.weight, model.head.weight, model.head.bias)] == [0.5, 2, 0]


def test_one_logit_is_weighted_as_two_classes_are():
    task = training(f"{NET} +data.classes=2 task=binary train.class_weights=[1,9]").task
    logits, labels = torch.randn(10, 1), torch.tensor([0, 1, 0, 0, 1, 0, 0, 0, 0, 0])
    each = F.binary_cross_entropy_with_logits(logits[:, 0], labels.float(), reduction="none")
    expected = np.average(each, weights=1 + 8 * labels)
    assert task.loss(logits, labels.float()).mean().item() == pytest.approx(expected)


def test_a_model_that_comes_in_evaluation_mode_keeps_its_dropout():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()), nn.Linear(2, 2)).eval()
    freeze(model, ["0"])
    assert frozen_modules(model) == ["0.1"]


def test_a_constructor_keeps_its_own_argument_called_freeze():
    built = training(f"{NET.replace('.Net', '.FreezesItself')} +model.freeze=true")
    moved = updates(built, 2)
    assert [bool(moved[f"{name}.weight"].any()) for name in ("stem.0", "body", "head")] == [True, False, True]


def test_a_dropped_batch_has_other_samples_in_each_epoch():
    loader = training(f"{NET} train.batch_size=30 train.drop_last=true").loader
    assert loader.steps_per_epoch == 1
    assert len(torch.cat([loader.batch(step).inputs[0] for step in range(1, 21)]).unique(dim=0)) == 53


@pytest.mark.parametrize(
    "overrides", ["model=mlp data=digits layout.replicas=4", f"{MLP} model.batch_norm=true data.size=41"]
)
def test_the_refusal_of_a_short_last_batch_names_the_key_that_drops_it(overrides):
    with pytest.raises(UserError, match=r"train\.drop_last=true"):
        training(overrides)
    assert run(f"{overrides} train.drop_last=true train.epochs=1")["steps"] == (22 if "digits" in overrides else 5)


def test_a_run_starts_from_another_with_a_new_head_and_then_needs_it_no_more(command):
    run(f"{NET} train.epochs=1", "source")
    tuned = f"{NET} +data.classes=2 model.init_from=source model.freeze=stem ensemble.size=2 train.epochs=2"
    run(f"{tuned} train.max_steps=0", "start")
    for k in range(2):
        torch.manual_seed(member_seed(0, k))
        head = {name: tensor for name, tensor in Net(2).state_dict().items() if name.startswith("head")}
        assert same_bits({name: rows[k] for name, rows in weights("start").items()}, weights("source") | head)
    assert "with a new head.weight, head.bias" in "".join(training(tuned).notes)

    whole = run(tuned, "whole")
    run(f"{tuned} train.max_steps=3")
    shutil.rmtree("source")
    run(tuned)
    assert same_bits(weights("run"), weights("whole"))
    assert command("evaluate run=run allow_custom=true output=scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["test"] == whole["test"]


def test_a_finished_run_notices_that_its_starting_weights_have_changed():
    tuned = f"{NET} model.init_from=source train.max_steps=1"
    run(f"{NET} train.epochs=1", "source")
    assert run(tuned) == run(tuned)
    run(f"{NET} train.epochs=2", "source")
    with pytest.raises(UserError, match="The weights of source have changed since run started"):
        run(tuned)


def test_each_member_starts_from_the_same_member_of_an_ensemble():
    run(f"{NET} train.epochs=1 ensemble.size=3", "source")
    start = f"{NET} model.init_from=source/model.safetensors seed=5"
    for overrides, rows in (("ensemble.size=2", slice(2)), ("ensemble.size=3 ensemble.member=2", slice(2, 3))):
        expected = {name: tensor[rows] for name, tensor in weights("source").items()}
        assert same_bits(training(f"{start} {overrides}").engine.weights(), expected)
    with pytest.raises(UserError, match=r"ensemble\.size of at most 3"):
        training(f"{start} ensemble.size=4")


def test_a_file_that_does_not_fit_the_whole_model_is_refused():
    state = Net(3).state_dict()
    save_file({key.replace("body", "neck"): tensor for key, tensor in state.items()}, "part.safetensors")
    with pytest.raises(UserError, match=r"lacks body.weight, body.bias, and has neck.bias.*model.allow_random=true"):
        training(f"{NET} model.init_from=part.safetensors")
    new, unused, *_ = training(f"{NET} model.init_from=part.safetensors model.allow_random=true").notes
    assert "with a new body.weight, body.bias" in new
    assert "no place for neck.bias, neck.weight" in unused
    with pytest.raises(UserError, match=r"stem.0.weight is shaped \[8, 6\] in part.safetensors, and \[9, 6\]"):
        training(f"{NET} model.init_from=part.safetensors +model.width=9")
    save_file({f"module.{key}": tensor for key, tensor in state.items()}, "wrapped.safetensors")
    with pytest.raises(UserError, match=r"No weight of wrapped\.safetensors fits.*removeprefix\('module\.'\)"):
        training(f"{NET} model.init_from=wrapped.safetensors")
    torch.save(state, "pickled.pt")
    with pytest.raises(UserError, match=r"Cannot read pickled\.pt as safetensors") as refusal:
        training(f"{NET} model.init_from=pickled.pt")
    exec(textwrap.dedent(str(refusal.value).partition("\n")[2]), {})
    assert training(f"{NET} model.init_from=pickled.safetensors").warnings == []


def test_a_run_on_other_characters_or_columns_is_no_start():
    gpt = "model=gpt model.width=8 model.depth=1 data=text data.context=4 train.max_steps=0 data.path="
    table = "data=csv data.target=y train.max_steps=0 data.path="
    numbers = "".join(f"{k / 7},{k / 3},{'pq'[k % 2]}\n" for k in range(30))
    files = {"a.txt": "abc" * 50, "b.txt": "abd" * 50, "a.csv": f"u,v,y\n{numbers}", "b.csv": f"v,u,y\n{numbers}"}
    for name, text in files.items():
        Path(name).write_text(text)
    for overrides, kind, message in (
        (gpt, "txt", "the characters of another text"),
        (table, "csv", "from the column v"),
    ):
        run(f"{overrides}a.{kind}", kind)
        assert training(f"{overrides}a.{kind} model.init_from={kind}").warnings == []
        with pytest.raises(UserError, match=message):
            training(f"{overrides}b.{kind} model.init_from={kind}")


def test_a_tied_weight_may_stand_in_the_file_under_one_name():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5, bias=False))
    model[1].weight = model[0].weight
    save_file({"0.weight": torch.ones(5, 2)}, "tied.safetensors")
    start = StartingWeights(Path("tied.safetensors"), range(1), {"task": "language", "vocabulary": {"size": 5}})
    start.load(0, model)
    assert model[1].weight.equal(torch.ones(5, 2))


@pytest.fixture
def pretrained():
    """timm reads these weights from a file, and takes their normalisation from its own table."""
    save_file(timm.create_model("test_resnet").state_dict(), "zoo.safetensors")
    model = "model=timm model.name=timm/test_resnet.r160_in1k model.pretrained=true"
    return f"{TINY_DATA} data.shape=[3,16,16] {model} +model.pretrained_cfg_overlay={{file:zoo.safetensors}}"


@pytest.mark.parametrize(
    ("keys", "stops"),
    [
        ("test_resnet", False),
        ("test_resnet.r160_in1k", True),
        ("test_resnet model.freeze=[conv1]", True),
        ("test_resnet model.freeze=[conv1] model.allow_random=true", False),
    ],
)
def test_a_timm_model_stops_where_its_pretrained_weights_seem_forgotten(command, keys, stops):
    status, said = command(f"train {TINY_DATA} data.shape=[3,16,16] model=timm model.name={keys} train.max_steps=0")
    assert status == 2 * stops, said
    assert ("Add model.pretrained=true" if stops else "It starts from random weights.") in said


def test_a_bare_file_of_weights_is_said_to_get_the_datas_normalisation():
    save_file(training(MLP).members.models.for_trial().state_dict(), "own.safetensors")
    for keys, is_said in [("", True), ("normalize_images=data", False)]:
        notes = training(f"{MLP} model.init_from=own.safetensors {keys}").notes
        assert any("set normalize_images" in note for note in notes) == is_said


def test_pretrained_weights_bring_their_normalisation_to_every_command(pretrained, command):
    from PIL import Image

    trained = run(f"{pretrained} train.max_steps=2")
    model = timm.create_model("test_resnet.r160_in1k", num_classes=4).eval()
    model.load_state_dict(weights("run"))
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    test = training(pretrained).data.test
    with torch.no_grad():
        logits = model((test.inputs / 255 - mean) / std)
    assert trained["test"]["loss"] == pytest.approx(F.cross_entropy(logits, test.labels).item(), rel=1e-5)

    Path("zoo.safetensors").unlink()
    Image.fromarray(test.inputs[0].permute(1, 2, 0).numpy()).save("first.png")
    assert command("evaluate run=run output=scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["test"] == trained["test"]
    assert command("predict run=run input=first.png output=first.csv")[0] == 0
    predicted = np.loadtxt("first.csv", delimiter=",", skiprows=1, usecols=range(2, 6))
    assert predicted == pytest.approx(logits[0].softmax(0).numpy(), abs=1e-5)
    further = training(f"{TINY_DATA} data.shape=[3,16,16] model=timm model.name=test_resnet model.init_from=run").data
    assert further.std == pytest.approx((255 * std).flatten().tolist())


def test_a_run_from_before_the_key_keeps_the_datas_normalisation(pretrained):
    run(f"{pretrained} normalize_images=data train.max_steps=2", "whole")
    run(f"{pretrained} normalize_images=data train.max_steps=1")
    folder = RunFolder(Path("run"))
    folder.begin({key: of for key, of in folder.config().items() if key != "normalize_images"}, folder.summary())
    run(f"{pretrained} train.max_steps=2")
    assert same_bits(weights("run"), weights("whole"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{NET} model.freeze=[stem,bodi]", "model.freeze has 'bodi', which matches no .* Nearest: body$"),
        (f"{NET} model.freeze=[*]", "leaves nothing to train"),
        (f"{NET} optimizer.groups=[{{match:haed,lr_scale:2}}]", "optimizer.groups has 'haed'.* Nearest: head$"),
        (f"{NET} optimizer.groups=[{{match:head}}]", "changes nothing"),
        (f"{NET} optimizer.groups=[{{match:head,lr:2}}]", "has the key lr, which does not exist"),
        (f"{NET} optimizer=custom optimizer._target_=torch.optim.Rprop {GROUPS}", "Rprop has no weight_decay"),
        (
            f"{NET} optimizer=custom optimizer._target_=torch.optim.LBFGS optimizer.groups=[{{match:head,lr_scale:2}}]",
            "LBFGS has one rate",
        ),
        (f"{NET} train.class_weights=[1,2]", "one for each of 3 classes: 0, 1, 2"),
        (f"{NET} train.class_weights=[0,0,0]", "a weight above 0"),
        (f"{NET} train.class_weights=balanced +data.values=true", "need data with classes"),
        (f"{NET} train.class_weights=balanced loss._target_=torch.nn.CrossEntropyLoss", "for the built-in loss"),
        (f"{NET} model.init_from=nowhere", "There is no nowhere"),
        (f"{NET} normalize_images=[0.5,0.5]", "is for pixels"),
        (f"{MLP} normalize_images=[[0.5,0.5,0.5],[1,1,1]]", "3 means, and the images have 2 channels"),
        (f"{MLP} normalize_images=[[128],[64]]", "Divide its numbers by 255"),
        (f"{MLP} normalize_images=[[0.5],[0]]", "above 0"),
        (f"{TINY_DATA} model=timm model.name=resnet18.a1_in1", r"Nearest: model.name=resnet18.a1_in1k"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(UserError, match=message):
        training(overrides)
