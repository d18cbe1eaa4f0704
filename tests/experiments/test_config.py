"""Presets, refusals, and that no option is idle."""

import re
import typing
from pathlib import Path

import pytest
from pydantic import BaseModel

from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves
from lockstep.experiments.config.composition import GROUPS, choices, compose, resolved
from lockstep.experiments.config.validation import validate
from lockstep.experiments.schema import Config
from scripts.reference import reference
from tests.support import LENET, MLP, ROOT, VIT, advance, cli, config, custom, same_bits, summary, training

RECIPES = {
    "experiment=spirals_ensemble": {
        "model.hidden": [32], "data.size": 100, "data.test_size": 2000, "optimizer.name": "sgd", "optimizer.lr": 0.2,
        "optimizer.momentum": 0, "train.epochs": 2000, "train.batch_size": 100, "ensemble.size": 16,
        "ensemble.sampling": "bootstrap",
    },
    "experiment=mnist_lamb": {
        "model.name": "lenet", "data.name": "mnist", "optimizer.name": "lamb", "optimizer.lr": 0.0025,
        "optimizer.weight_decay": 0.01, "optimizer.eps": 1e-6, "optimizer.bias_correction": False,
        "optimizer.max_weight_norm": 10, "train.epochs": 6, "train.batch_size": 64, "train.log_every": 10,
        "precision.name": "fp16_o2", "precision.loss_scale": 1024, "train.min_accuracy": 0.97,
    },
    "experiment=cifar_fp8_vit": {
        "model.name": "vit", "data.name": "cifar10", "optimizer.name": "adamw", "optimizer.lr": 1e-3,
        "optimizer.beta1": 0.8, "optimizer.weight_decay": 3e-7, "schedule.warmup_steps": 1000, "schedule.warmup": "log",
        "train.epochs": 2, "train.batch_size": 16, "train.clip_norm": 1, "precision.name": "fp8",
        "precision.around": "fp16_o2", "precision.level": "O3", "precision.initial_scale": 2**15,
        "precision.growth_interval": 500, "precision.hysteresis": 2,
    },
    "experiment=cifar_fast": {"schedule.name": "linear", "schedule.warmup_steps": 100},
    "experiment=cifar_fast schedule=cosine": {"schedule.name": "cosine", "schedule.warmup_steps": 100},
    "model=lenet": {"precision.name": "fp32", "train.min_accuracy": None, "train.epochs": 6},
    "experiment=cifar_fp8_vit precision=fp32": {"precision.level": None, "train.batch_size": 16},
    "model=vit optimizer=lamb": {"optimizer.beta1": 0.9, "optimizer.lr": 0.005, "schedule.warmup_steps": 1000},
    "optimizer=adam": {"optimizer.lr": 0.002, "ensemble.size": 16, "train.epochs": 2000},
    "data=digits": {"ensemble.size": 1, "optimizer.momentum": 0.9},
    "model=vit data=digits schedule=linear train.epochs=3": {"schedule.name": "linear", "train.epochs": 3},
    "experiment=mnist_lamb data=digits model=mlp": {"model.name": "mlp", "data.name": "digits"},
}  # fmt: skip


@pytest.mark.parametrize("overrides", RECIPES)
def test_presets(overrides):
    values = named_leaves(config(overrides).plain(), ".")
    assert {key: values[key] for key in RECIPES[overrides]} == RECIPES[overrides]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.lrr=1", "Nearest: optimizer.lr"),
        ("epochs=3", "Nearest: train.epochs"),
        ("modle=vit", "Nearest: model"),
        ("model=vit optimizer.momentum=0.9", "no key optimizer.momentum with optimizer=adamw"),
        ("precision=fp88", "Nearest: precision=fp8 "),
        ("precision=8", "Nearest: precision=fp8 "),
        ("train.epochs=many", "train.epochs must be"),
        ("-m optimizer.lr=0.1,-1", r"job 1 \(optimizer.lr=-1\): optimizer.lr must be"),
        ("optimizer.lr=0.1,0.2", "add -m"),
        ("model=lenet data.path=photos", "belongs to: data=csv or data=folder or data=text"),
        ("seed=(", r"""Cannot read the override.*\n.*'seed="\("'"""),
        ("model=vit data=spirals", "needs images"),
    ],
)
@pytest.mark.slow
def test_a_mistake_exits_2_without_torch_a_traceback_or_a_folder(overrides, message, tmp_path):
    result = cli(overrides, python=["-X", "importtime"])
    said = [line for line in result.stderr.splitlines() if not line.startswith("import time")]
    assert result.returncode == 2
    assert re.search(message, "\n".join(said))
    assert len(said) <= 4
    assert said[0].startswith("Error: ")
    assert " hydra\n" in result.stderr
    assert " torch\n" not in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_help_lists_groups_and_examples_without_torch():
    result = cli("--help", python=["-X", "importtime"])
    assert result.returncode == 0
    assert "bf16, bf16_o2, custom, fp16, fp16_o2, fp32, fp8" in result.stdout
    assert "python -m experiments.train model=vit precision=fp8" in result.stdout
    assert " torch\n" not in result.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+train.epoch=3", "no key train.epoch. Nearest: train.epochs"),
        ("~train.epochs", "train.epochs is missing"),
        ("train.epochs=2.5", "train.epochs must be an integer, not 2.5"),
        ("train.epochs=true", "train.epochs must be an integer"),
        ("optimizer.lr=nan", "optimizer.lr must be a finite number"),
        ("optimizer.lr=1e39", "optimizer.lr must be less than"),
        ("train.min_accuracy=97", "train.min_accuracy must be less than or equal to 1"),
        ("train.compile=yes", "train.compile must be 'auto' or true or false"),
        ("ensemble.sampling=bootstrp", "Nearest: ensemble.sampling=bootstrap"),
        ("model.hidden=[8,0]", "model.hidden must be greater"),
        ("model.name=vit", "model=CHOICE"),
        ("model=custom", "model._target_"),
        ("model=vit model.patch=5", "Nearest: model.patch=4"),
        ("model=vit model.heads=5", "Nearest: model.heads=4"),
        ("model=vit model.head=false", "model.width=10"),
        ("data.flip=true", "need images"),
        ("model=vit data.shrink_until=0.5", "takes them at any size"),
        ("model=cnn data=spirals", "model=cnn needs images"),
        ("train.accumulate=3", "Nearest: train.accumulate=2"),
        ("optimizer.nesterov=true", "needs momentum"),
        ("ensemble.sampling=kfold ensemble.size=1", "at least two"),
        ("ensemble.member=16", "The last is 15"),
        ("precision.backend=emulated", "nothing to emulate"),
        ("precision=mxfp8 precision.level=O1", "Use precision=fp8"),
        ("precision=fp8 precision.level=O2", "SGD has none"),
        ("precision=fp8 precision.backend=torch", "none for an ensemble"),
        ("precision=mxfp4 precision.format=e4m3", "Nearest: precision.format=e2m1"),
        ("precision=fp16 precision.loss_scale=8 precision.hysteresis=2", "needs precision.loss_scale=dynamic"),
        ("search=optuna", "data.val_fraction"),
        ("engine=fsdp", "Use engine=ddp, or ensemble.size=1"),
        ("engine.zero_stage=1", "Add engine=deepspeed"),
        ("model=vit engine=deepspeed engine.zero_stage=3 precision=bf16_o2", "Use bf16, or"),
        ("model=gemm data=digits", "Use data=described"),
    ],
)
def test_refusals_name_the_key_and_the_fix(overrides, message):
    with pytest.raises(UserError, match=message):
        config(overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (custom("Smal"), "Nearest: Small"),
        (f"{custom('Small')} +model.widht=3", "unexpected keyword argument 'widht'"),
        (custom("WrongClasses"), r"gives \[2, 7\] for 2 samples, and the data needs \[2, 4\]"),
        (f"{custom('WrongClasses')} data.shape=[1,3,3]", r"fails on inputs of float32 shaped \[2, 1, 3, 3\]"),
        ("model=custom model._target_=nowhere.Net", "No module named 'nowhere'"),
        (f"{MLP} model.batch_norm=true data.size=41", "a micro-batch of one"),
        (f"{MLP} data.val_fraction=0.001", "0 to hold out"),
        (f"{MLP} ensemble.sampling=kfold ensemble.size=41", "40 samples into 41 folds"),
        ("accelerator=cuda accelerator.index=99", "asks for device 99"),
    ],
)
def test_refusals_that_need_the_model_or_the_data(overrides, message):
    with pytest.raises(UserError, match=message):
        training(overrides)


OPTIONS = {
    f"{MLP} optimizer=sgd": """seed=1 data.seed=1 data.val_fraction=0.2 data.crop=1 data.flip=true data.mixup=0.4
        data.size=36 train.batch_size=4 train.clip_norm=0.1 train.label_smoothing=0.1 train.ema=0.5
        model.activation=tanh model.dropout=0.1 optimizer.lr=0.1 optimizer.weight_decay=0.1 optimizer.momentum=0.5
        optimizer.nesterov=true schedule=cosine schedule=linear schedule.warmup_steps=3 ensemble.sampling=bootstrap""",
    "ensemble.size=1 schedule.warmup_steps=5": "data.noise=0.2 data.rotations=2 schedule.warmup=log",
    f"{MLP} model.batch_norm=true": "train.accumulate=2",
    f"{MLP} optimizer=adamw": """optimizer.beta1=0.5 optimizer.beta2=0.5 optimizer.eps=0.1
        optimizer.exclude_bias_and_norm=true""",
    f"{LENET} optimizer=lamb": "optimizer.max_weight_norm=0.5 optimizer.bias_correction=true optimizer.pin_ratio=true",
    VIT: """model.heads=4 model.attention_scale=1 model.dropout=0.1 model.attention_dropout=0.1 model.drop_path=0.5
        model.activation=gelu""",
    f"{MLP} precision=fp8": """precision.margin=8 precision.history=1 precision.amax=most_recent precision.format=e4m3
        precision.around=bf16 precision.stochastic_rounding=true precision.level=O1 precision.exclude=[head]
        precision.include=[head] precision.loss_scale=1000""",
    f"{MLP} precision=fp16 precision.initial_scale=1000000": """precision.initial_scale=4 precision.growth_interval=1
        precision.hysteresis=3""",
}


@pytest.mark.parametrize("base", OPTIONS, ids=range(len(OPTIONS)))
def test_each_option_changes_the_weights(base):
    def trained(option):
        advance(built := training(f"{base} {option}"), 8)
        return built.engine.weights()

    usual = trained("")
    assert same_bits(trained(""), usual)
    assert [option for option in OPTIONS[base].split() if same_bits(trained(option), usual)] == []


def fields(annotation, path=""):
    """Every key that the schema knows, with any choice of groups."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        inner = annotation.model_fields.items()
        return {key for name, f in inner for key in fields(f.annotation, f"{path}.{f.alias or name}".lstrip("."))}
    branches = [] if typing.get_origin(annotation) is list else typing.get_args(annotation)
    return set().union(*(fields(branch, path) for branch in branches)) - {path} or {path}


def test_the_reference_is_current_and_has_exactly_the_schemas_keys():
    page = (ROOT / "docs/reference.md").read_text()
    assert page == reference(), "run make docs"
    listed = set(re.findall(r"^\| `([\w.]+)` ", page, re.MULTILINE))
    not_for_users = {"search.share", "typed_keys"}
    assert {key for key in listed ^ fields(Config) if not key.endswith(".name")} == not_for_users


def test_the_manual_names_every_choice():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [each for group in GROUPS for each in choices(group) if f"`{each}`" not in manual] == []


@pytest.mark.slow
def test_a_users_own_configs_come_by_config_dir():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/short.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /optimizer: adam\ntrain:\n  max_steps: 3\n"
    )
    assert cli("--config-dir mine -m experiment=short seed=0,1 output_dir=sweep").returncode == 0
    assert summary("sweep/1")["steps"] == 3


@pytest.mark.parametrize(
    "overrides",
    [
        "model=vit data=digits precision=fp8 precision.exclude=[*.fc1] optimizer.lr=1 optimizer=lamb train.ema=null",
        "experiment=ipu_replication layout.weights=[{name:W,kind:none}] layout.inputs.kind=all layout.inputs.size=null",
        "model=custom model._target_=a.B +model.width=3 model.width=4 +loss.gamma=2 loss._target_=a.c",
    ],
)
def test_the_shortcut_of_the_tests_gives_what_hydra_gives(overrides):
    overrides += " output_dir=run"
    assert config(overrides) == validate(resolved(compose(["accelerator=cpu", *overrides.split()])))
