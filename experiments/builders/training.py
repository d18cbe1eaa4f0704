"""Putting the parts together, in order: device, precision, data, model, optimizer, engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from data.dataset import DataSet
from data.feed import Feed, bytes_per_member
from experiments.builders.datasets import build_data, build_feed, build_sampler
from experiments.builders.description import introduce
from experiments.builders.machine import build_device
from experiments.builders.modules import model_factory
from experiments.builders.optimizers import build_knobs, build_optimizer
from experiments.builders.precisions import build_precision
from experiments.schema import Config
from lockstep.engines.compiling import should_compile
from lockstep.engines.engine import Engine
from lockstep.engines.learner import Learner
from lockstep.engines.memory import check_memory
from lockstep.engines.single import SingleEngine
from lockstep.engines.stacked import StackedEngine
from lockstep.engines.state import State
from lockstep.engines.survey import Survey, named_tensors
from lockstep.errors import UserError
from lockstep.objective import Classification
from lockstep.randomness import member_seed


@dataclass(frozen=True)
class Training:
    engine: Engine
    feed: Feed
    objective: Classification
    steps: int  # that the schedule spans
    seeds: list[list[int]]  # of each job's members
    facts: dict[str, Any]  # for the summary


def build(configs: Sequence[Config], prepare: Callable[[int, nn.Module], None] = lambda *_: None) -> Training:
    """One engine for all members of `configs`, which differ only where a stack allows.

    `prepare(k, model)` may change member k's initial weights.
    """
    config, train = configs[0], configs[0].train
    members = len(configs) * len(config.ensemble.members)
    device = build_device(config.accelerator)
    precision = build_precision(config, device, stacked=members > 1)
    create = model_factory(config)
    data = build_data(config.data).to(device)
    sampler = build_sampler(config, data)

    batch_size = min(train.batch_size, sampler.slots)
    micro_batch = min(train.batch_size // train.accumulate, batch_size)
    smallest = min(size % micro_batch or micro_batch for size in (batch_size, sampler.slots % batch_size))
    model, objective = create(config.seed).to(device), Classification(data.classes)
    survey = _survey(model, data, min(2, smallest))
    learner = Learner.of(model, survey, precision, build_optimizer(configs), objective, micro_batch, device)
    if members > 1:
        state = learner.start(named_tensors(create(config.seed)))
        check_memory(learner, state, members, bytes_per_member(data, batch_size, train.eval_batch_size))

    feed = build_feed(configs, data, sampler)
    steps = train.epochs * feed.steps_per_epoch
    values = batch_size * math.prod(data.input_shape)
    compile = should_compile(train.compile, learner, members=members, steps=steps, batch_values=values)
    facts = introduce(config, data, learner, members, compile)

    seeds = [[member_seed(job.seed, k) for k in job.ensemble.members] for job in configs]
    all_seeds = [seed for own in seeds for seed in own]
    knobs = [each for job in configs for each in [build_knobs(job, steps)] * len(job.ensemble.members)]

    def start(member: int) -> State:
        prepare(member, fresh := create(all_seeds[member]))
        return learner.start(named_tensors(fresh))

    engine: Engine
    if members == 1:
        engine = SingleEngine(learner, start(0), knobs[0], all_seeds[0], compile)
    else:
        engine = StackedEngine(learner, start, knobs, all_seeds[0], batch_size, compile)
    return Training(engine, feed, objective, steps, seeds, facts)


def _survey(model: nn.Module, data: DataSet, samples: int) -> Survey:
    """Try the model on as few samples as it will ever get, so that it fails now and not at the end of an epoch."""
    try:
        survey = Survey.of(model, data.normalize(data.train.inputs[:samples]))
    except (RuntimeError, ValueError) as error:
        if "more than 1 value per channel" in str(error):
            raise UserError(
                f"BatchNorm cannot train on one sample, and {data.train.size} samples leave a micro-batch of one. "
                "Change train.batch_size or train.accumulate."
            ) from error
        shape = ", ".join(map(str, data.input_shape))
        raise UserError(f"The model fails on inputs shaped [batch, {shape}]: {error}") from error
    if survey.output_shape != (len(data.classes),):
        raise UserError(
            f"The model gives {list(survey.output_shape)} for a sample, and the data needs [{len(data.classes)}], a "
            "score for each class. Let its constructor take num_classes."
        )
    return survey
