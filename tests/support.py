"""Ways into the product that the tests share."""

import copy
import json
import os
import subprocess
from contextlib import nullcontext
from functools import cache, reduce
from pathlib import Path
from unittest import mock

import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from safetensors.torch import load_file

from lockstep.experiments.builders import build, introduce
from lockstep.experiments.builders.datasets import build_data
from lockstep.experiments.builders.modules import model_spec
from lockstep.experiments.config.composition import GROUPS, compose, resolved
from lockstep.experiments.config.validation import validate
from lockstep.experiments.running.jobs import run_together
from lockstep.experiments.running.parity import check_parity
from tests.warm import COLD_PYTHON, warm_python

ROOT = Path(__file__).parents[1]
TINY_DATA = "data=synthetic data.size=40 data.test_size=20 data.shape=[2,8,8] data.classes=4 train.batch_size=8"
MLP = f"{TINY_DATA} model=mlp model.hidden=[24]"
VIT = f"{TINY_DATA} model=vit model.depth=2 model.width=16 model.patch=4"
LENET = f"{TINY_DATA} model=lenet model.channels=[4,6] model.hidden=20"
PLAIN_SGD = "optimizer=sgd optimizer.momentum=0 optimizer.lr=0.1"


@cache
def _with_groups(choices, command):
    return resolved(compose(choices, command))


@cache
def config(overrides, command="train"):
    """Hydra takes a fifth of a second, so it only chooses the groups. test_config.py holds this equal to Hydra."""
    words = ["accelerator=cpu", *overrides.split()]
    choices = tuple(word for word in words if word.partition("=")[0] in GROUPS)
    values = copy.deepcopy(_with_groups(choices, command))
    for override in OverridesParser.create().parse_overrides([word for word in words if word not in choices]):
        *path, key = override.key_or_group.split(".")
        section = reduce(lambda node, name: node.get(name) or {}, path, values)
        if (
            not section
            or override.is_delete()
            or (key in section) == override.is_add()
            or isinstance(override.value(), dict)
        ):
            return validate(resolved(compose(words, command)))
        section[key] = override.value()
    return validate(values)


def parity(world, overrides):
    return check_parity(world, config(overrides, "parity"))


def custom(name):
    return f"{TINY_DATA} model=custom model._target_=tests.custom_models.{name}"


def training(*overrides):
    """One engine for one job or, given several, for their stack."""
    return build([config(each) for each in overrides])


def facts(overrides):
    return introduce(config(overrides), training(overrides))


def plain_model(overrides, seed=0):
    spec = model_spec(config(overrides), build_data(config(overrides)).info())
    torch.manual_seed(seed)
    return spec()


def advance(built, steps, first=1):
    """Take steps, and return what the last one saw."""
    seen = {}
    for step in range(first, first + steps):
        seen = built.engine.step(built.loader.batch(step), step, observe=step == first + steps - 1)
    return seen


def snapshot(tensors, member=slice(None)):
    return {name: tensor[member].clone() for name, tensor in tensors.items()}


def updates(built, steps):
    """The weights after some steps less the weights before, with the member axis first."""
    before = snapshot(built.engine.weights())
    advance(built, steps)
    return {name: (tensor - before[name]).float() for name, tensor in built.engine.weights().items()}


def distance(actual, expected):
    """The relative error over all tensors together: Adam turns noise into whole steps where a gradient is zero."""
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys()
        actual, expected = (torch.cat([of[name].flatten().double() for name in expected]) for of in (actual, expected))
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def same_bits(first, second):
    def raw(tensor):
        return tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)

    return first.keys() == second.keys() and all(
        not first[name].numel() or torch.equal(raw(first[name]), raw(second[name])) for name in first
    )


def job(overrides, folder):
    return config(overrides).model_copy(update={"output_dir": str(folder)})


def run(overrides, folder="run", page=False):
    """Train in this process, and return the summary. A page takes longer to draw than most tests take to train."""
    with nullcontext() if page else mock.patch("lockstep.experiments.running.jobs.write_run_page"):
        run_together([job(overrides, folder)])
    return summary(folder)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def weights(folder, stem="model"):
    return load_file(Path(folder, f"{stem}.safetensors"))


def start(arguments, command="train", python=(), cold=False, **environment):
    return subprocess.Popen(
        [COLD_PYTHON if cold or python else warm_python(), *python, "-m", f"experiments.{command}", *arguments.split()],
        env={**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def cli(arguments, command="train", python=(), cold=False, **environment):
    """Run a command as a user would."""
    process = start(arguments, command, python, cold, **environment)
    out, err = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)
