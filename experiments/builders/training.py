"""Putting the parts together, in order: device, precision, data, model, optimizer, engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lockstep.core.batch import BatchShard
from lockstep.core.errors import UserError
from lockstep.core.randomness import member_seed
from lockstep.core.world import ALONE, World
from lockstep.data.dataset import DataSet
from lockstep.data.loader import BatchLoader, bytes_per_member
from lockstep.engines.compiling import should_compile
from lockstep.engines.engine import Engine
from lockstep.engines.learner import Learner
from lockstep.engines.memory import check_memory
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.state import State
from lockstep.experiments.builders.datasets import build_data, build_loader, build_sampler
from lockstep.experiments.builders.description import introduce
from lockstep.experiments.builders.engines import build_engine, can_compile
from lockstep.experiments.builders.machine import build_device
from lockstep.experiments.builders.modules import model_spec, signature
from lockstep.experiments.builders.objectives import build_objective
from lockstep.experiments.builders.optimizers import build_knobs, build_optimizer
from lockstep.experiments.builders.precisions import build_precision
from lockstep.experiments.builders.vendors import in_worker
from lockstep.experiments.config.conflicts import check
from lockstep.experiments.schema import Config
from lockstep.modules.info import ModelInfo, named_tensors
from lockstep.precision.policy import Precision
from lockstep.replicas import layout as layouts
from lockstep.replicas.local import as_one_replica
from lockstep.tasks.task import Objective


@dataclass(frozen=True)
class Training:
    engine: Engine
    loader: BatchLoader
    learner: Learner
    data_info: dict[str, Any]  # of the data
    steps: int  # that the schedule spans
    seeds: list[list[int]]  # of each job's members
    facts: dict[str, Any]  # for the summary


def build(
    configs: Sequence[Config],
    world: World = ALONE,
    prepare: Callable[[int, nn.Module], None] = lambda *_: None,
    watched: bool = False,
) -> Training:
    """One engine for all members of `configs`, which differ only where a stack allows.

    `prepare(k, model)` may change member k's initial weights. An engine that is `watched` shows what parity needs.
    """
    config, train = configs[0], configs[0].train
    size = len(config.ensemble.members)
    members, layout = len(configs) * size, config.layout.built(train.accumulate)
    stack = layouts.per_rank(layout, world.size) if config.layout.used else members

    device = build_device(config.accelerator)
    precision = build_precision(config, device, stacked := members > 1 or config.layout.used)
    data = build_data(config.data).to(device)
    check(config, (list(data.input_shape), len(data.classes)))
    soft = bool(config.data.mixup) or any(job.train.label_smoothing for job in configs)
    objective, sampler = build_objective(config, data, device, soft, stacked), build_sampler(config, data)
    plan = model_spec(config, data_info := data.data_info())

    def seed_of(member: int) -> int:
        return member_seed(configs[member // size].seed, config.ensemble.members[member % size])

    def create(member: int, replica: int = 0) -> nn.Module:
        prepare(member, model := plan.create(seed_of(member)))
        return as_one_replica(model, layout, replica)

    batch_size = min(train.batch_size * layout.iterations, sampler.slots)
    micro_batch, smallest = _micro_batches(config, {batch_size, sampler.slots % batch_size or batch_size}, world)
    model = create(0).to(device)
    survey = _survey(config, model, data, objective, min(2, smallest))
    optimizer = build_optimizer(configs, {name: model.get_parameter(name) for name in survey.trained})

    def learner_of(model: nn.Module, precision: Precision) -> Learner:
        return Learner.of(model.to(device), survey, precision, optimizer, objective, micro_batch, device, watched)

    learner = learner_of(model, precision)

    def start(row: int) -> State:
        return learner.start(named_tensors(create(0, row) if config.layout.used else create(row)))

    if stack > 1:
        check_memory(learner, start(0), stack, bytes_per_member(data, batch_size, train.eval_batch_size))
    loader = build_loader(configs, data, sampler, world)
    steps, values = train.epochs * loader.steps_per_epoch, batch_size * math.prod(data.input_shape)
    compile = can_compile(config) and should_compile(
        train.compile, learner, members=stack, steps=steps, batch_values=values
    )
    facts = introduce(config, data, learner, members, compile, world)

    hyperparameters = [each for job in configs for each in [build_knobs(job, steps)] * size]
    step_seeds = StepSeeds(seed_of(0), device, world.rank)
    engine = build_engine(
        config,
        learner,
        lambda precision: learner_of(create(0), precision),
        start,
        hyperparameters,
        step_seeds,
        batch_size if compile else None,
        world,
    )
    if config.worker:
        engine = in_worker(config, engine, learner, plan, loader, hyperparameters[0], step_seeds, world)
    seeds = [[seed_of(first + k) for k in range(size)] for first in range(0, members, size)]
    return Training(engine, loader, learner, data_info, steps, seeds, facts)


def _micro_batches(config: Config, batch_sizes: set[int], world: World) -> tuple[int, int]:
    """The most and the fewest samples that the model will get in one pass."""
    if config.layout.used:
        sizes = [layouts.micro_batch(config.layout.built(config.train.accumulate), size) for size in batch_sizes]
        if len(sizes) > 1 and config.train.accumulate > 1:
            raise UserError(
                f"A layout that accumulates needs equal batches, and the last of an epoch has {min(batch_sizes)} "
                f"samples, not {max(batch_sizes)}. Choose a train.batch_size that divides the data."
            )
        return max(sizes), min(sizes)
    most = math.ceil(min(config.train.batch_size // config.train.accumulate, max(batch_sizes)) / world.size)
    shares = (BatchShard(size, World(rank, world.size)) for size in batch_sizes for rank in range(world.size))
    return most, min(cut.stop - cut.start for share in shares for cut, _ in share.cuts(most))


def _survey(config: Config, model: nn.Module, data: DataSet, objective: Objective, samples: int) -> ModelInfo:
    """Try the model on as few samples as it will ever get, so that it fails now and not at the end of an epoch."""
    inputs, _ = data.train.take(torch.arange(samples, device=data.train.labels.device))
    try:
        survey = ModelInfo.of(model, data.normalize(inputs), signature(config))
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        if "more than 1 value per channel" in str(error):
            raise UserError(
                f"BatchNorm cannot train on one sample, and {data.train.size} samples leave a micro-batch of one. "
                "Change train.batch_size or train.accumulate."
            ) from error
        shape = ", ".join(map(str, data.input_shape))
        raise UserError(f"The model fails on inputs shaped [batch, {shape}]: {error}") from error
    if objective.output_shape not in (None, survey.output_shape):
        meaning = "a score for each class" if data.classes else "the predicted value"
        raise UserError(
            f"The model gives {list(survey.output_shape)} for a sample, and the data needs "
            f"{list(objective.output_shape or ())}, {meaning}. Let its constructor take num_classes."
        )
    return survey
