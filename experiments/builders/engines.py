"""The `engine` group: which engine executes the steps."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from lockstep.core.world import World
from lockstep.engines.engine import Engine
from lockstep.engines.learner import Learner
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.sharded import ShardedEngine, Shards
from lockstep.engines.single import SingleEngine
from lockstep.engines.stacked import StackedEngine
from lockstep.engines.state import State
from lockstep.experiments.config.zero_settings import zero_settings
from lockstep.experiments.schema import Config
from lockstep.launch.group import ensure_group
from lockstep.optim.optimizer import Hyperparameters
from lockstep.precision.policy import Precision
from lockstep.replicas.engine import ReplicaEngine
from lockstep.replicas.local import LocalReplicas

log = logging.getLogger("lockstep.build")


def engine_name(config: Config, members: int, world: World) -> str:
    if config.worker:
        return "worker"
    if config.zero_stage is not None:
        return f"zero{config.zero_stage}"
    if config.layout.used:
        return "replicas"
    if config.engine.name != "auto":
        return config.engine.name
    return "ddp" if world.size > 1 else "stacked" if members > 1 else "single"


def can_compile(config: Config) -> bool:
    return config.engine.name != "fsdp" and config.zero_stage != 3


def build_engine(
    config: Config,
    learner: Learner,
    another: Callable[[Precision], Learner],
    start: Callable[[int], State],
    hyperparameters: Sequence[Hyperparameters],
    seeds: StepSeeds,
    compiled_size: int | None,
    world: World,
) -> Engine:
    """`another` gives a learner with a network of its own, and `start` the first state of a member or a replica."""
    compile = compiled_size is not None
    if config.layout.used:
        replicas = LocalReplicas(config.layout.built(config.train.accumulate), world)
        return ReplicaEngine(learner, start, hyperparameters[0], seeds, replicas, compile)
    if len(hyperparameters) > 1:
        return StackedEngine(learner, start, hyperparameters, seeds, compiled_size)
    if config.worker:  # whose own engine divides the model, if any does
        return SingleEngine(learner, start(0), hyperparameters[0], seeds)
    shard: Callable[[Learner], Shards]
    if settings := zero_settings(config, world.size):
        from lockstep.engines.zero import ZeroShards

        shard = partial(ZeroShards, settings=settings)
    elif config.engine.name == "fsdp":
        from lockstep.engines.fsdp import FsdpShards

        shard = FsdpShards
    else:
        return SingleEngine(learner, start(0), hyperparameters[0], seeds, compile)

    ensure_group()
    if config.precision.level:
        log.info(
            "           weights and gradients are rounded tensor by tensor, and stay in this engine's fp32 buffers"
        )
    divided = another(replace(learner.precision, stays_wide=True))
    return ShardedEngine(learner, divided, shard, start(0), hyperparameters[0], seeds, compile)
