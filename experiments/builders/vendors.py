"""A vendor's stack under another interpreter: PopTorch for `accelerator=ipu`, MS-AMP for `precision.backend=msamp`."""

import logging
from dataclasses import asdict, replace
from typing import Any

import torch

from lockstep.core.errors import UserError
from lockstep.core.world import World
from lockstep.data.loader import BatchLoader
from lockstep.engines.engine import Engine
from lockstep.engines.learner import Learner
from lockstep.engines.seeding import StepSeeds
from lockstep.experiments.config.zero_settings import zero_settings
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import Cuda, Ipu
from lockstep.experiments.schema.optimizer import AnyOptimizer, CustomOptimizer, Lamb, Sgd
from lockstep.launch.dist_env import dist_env, meeting_point
from lockstep.launch.tools import free_port
from lockstep.modules.spec import COPIES, ModelSpec
from lockstep.optim.optimizer import Hyperparameters
from lockstep.tasks.classification import Classification
from lockstep.tasks.regression import Regression
from lockstep.vendors.engine import WorkerEngine, plain_weights
from lockstep.vendors.process import Worker
from lockstep.vendors.workers.task import Task

log = logging.getLogger("lockstep.build")

_OBJECTIVES: dict[type, str] = {Classification: "classification", Regression: "regression"}


def in_worker(
    config: Config,
    mirror: Engine,
    learner: Learner,
    plan: ModelSpec,
    loader: BatchLoader,
    hyperparameters: Hyperparameters,
    seeds: StepSeeds,
    world: World,
) -> Engine:
    """The engine whose worker takes the steps that `mirror` would have taken."""
    accelerator, layout = config.accelerator, config.layout.built(config.train.accumulate)
    assert isinstance(accelerator, Ipu | Cuda)
    assert accelerator.python
    assert config.worker
    if world.size > 1 and config.zero_stage is None:
        raise UserError(f"{config.worker} cannot join these {world.size} ranks. Start one process.")
    if learner.survey.moving and layout.replicas * world.size > 1:
        raise UserError(
            f"{config.worker} would not average {learner.survey.moving[0]} over the copies of the model. "
            "Train one copy, or a model without BatchNorm."
        )
    environment: dict[str, str] = {}
    if isinstance(accelerator, Ipu):
        settings = _ipu_settings(config, accelerator, loader)
    else:
        device = accelerator.index + (own.local_rank if (own := dist_env()) else 0)
        settings = {
            "level": config.precision.level,
            "layers": list(learner.network.layers),
            "bf16": learner.precision.half is not None,
            "device": device,
            "zero": zero_settings(config, world.size),
            "ranks": world.size,
        }
        environment = _rendezvous(world, device) if settings["zero"] else {}
    worker = Worker(config.worker, accelerator.python, environment)
    log.info(f"worker     {config.worker} under Python {worker.versions['python']}, torch {worker.versions['torch']}")
    worker.call("start", task=vars(_task(config, mirror, learner, plan)), **settings)
    return WorkerEngine(worker, mirror, learner, hyperparameters, seeds, layout if config.layout.used else None, world)


def _task(config: Config, mirror: Engine, learner: Learner, plan: ModelSpec) -> Task:
    survey, spares = learner.survey, learner.optimizer.exclude_bias_and_norm
    spared = [name for name, shape in survey.trained.items() if spares and len(shape) <= 1]
    return Task(
        model_spec=asdict(replace(plan, file=plan.file and COPIES.get(plan.file, plan.file))),
        signature=asdict(survey.signature),
        seed=config.seed,
        weights=plain_weights(mirror),
        objective=_OBJECTIVES.get(type(learner.objective), "own"),
        optimizer=config.optimizer.name,
        arguments=_arguments(config.optimizer),
        decayed=[name for name in survey.trained if name not in spared],
        spared=spared,
        clip_norm=config.train.clip_norm,
        resting=[name for name, module in learner.network.model.named_modules() if not module.training],
        watched=learner.network.tap is not None,
    )


def _arguments(chosen: AnyOptimizer) -> dict[str, Any]:
    assert not isinstance(chosen, CustomOptimizer)
    shared = {"lr": chosen.lr, "weight_decay": chosen.weight_decay}
    if isinstance(chosen, Sgd):
        return shared | {"momentum": chosen.momentum, "nesterov": chosen.nesterov}
    arguments = shared | {"betas": (chosen.beta1, chosen.beta2), "eps": chosen.eps}
    if isinstance(chosen, Lamb):
        cap = chosen.max_weight_norm or torch.finfo(torch.float32).max
        return arguments | {"bias_correction": chosen.bias_correction, "max_weight_norm": cap}
    return arguments


def _ipu_settings(config: Config, accelerator: Ipu, loader: BatchLoader) -> dict[str, Any]:
    first, last = loader.batch(1), loader.batch(loader.steps_per_epoch)
    if first.share.total != last.share.total or first.share.total % config.train.accumulate:
        samples = first.share.total * (loader.steps_per_epoch - 1) + last.share.total
        raise UserError(
            f"An IPU's program has one batch size, and {samples} training samples leave a last batch of "
            f"{last.share.total}. Choose a train.batch_size that divides them."
        )
    layout = asdict(config.layout.built(config.train.accumulate))
    return {
        "layout": layout,
        "simulator": accelerator.simulator,
        "inputs": first.inputs[0],
        "targets": first.targets[0],
    }


def _rendezvous(world: World, device: int) -> dict[str, str]:
    """The workers make a process group of their own, on a free port of the first rank's host."""
    address = meeting_point()[0] if world.size > 1 else "127.0.0.1"
    port = None if world.rank else free_port(address)
    values = {"RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_RANK": device, "MASTER_ADDR": address}
    values |= {"MASTER_PORT": world.gather(port)[0], "TORCHELASTIC_USE_AGENT_STORE": False}
    return {name: str(value) for name, value in values.items()}
