"""Training under another interpreter: PopTorch for `accelerator=ipu`, MS-AMP for `precision.backend=msamp`."""

import logging
from dataclasses import asdict, replace
from typing import Any

import torch

from lockstep.core.errors import UserError
from lockstep.core.world import World
from lockstep.data.loader import BatchSource
from lockstep.engines.engine import Engine
from lockstep.experiments.config.zero_settings import zero_settings
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import Cuda, Ipu
from lockstep.launch.dist_env import dist_env, meeting_point
from lockstep.launch.ranks import free_port
from lockstep.modules.noise import StepSeeds
from lockstep.modules.spec import COPIES, ModelSpec
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.training.assembly import Training
from lockstep.vendors.engine import Worker, WorkerEngine, plain_weights
from lockstep.vendors.workers.task import WorkerTask

log = logging.getLogger("lockstep.build")

_ARGUMENTS = ("lr", "weight_decay", "momentum", "nesterov", "betas", "eps", "bias_correction", "max_weight_norm")


def in_worker(config: Config, training: Training, spec: ModelSpec, world: World) -> Engine:
    """The engine whose worker takes the steps that the training's own engine would have taken."""
    accelerator = config.accelerator
    layout = config.layout.built(config.train.accumulate)
    members = training.members
    functional = training.execution.functional
    assert isinstance(accelerator, Ipu | Cuda)
    assert accelerator.python
    assert config.worker
    if world.size > 1 and config.zero_stage is None:
        raise UserError(f"{config.worker} cannot join these {world.size} ranks. Start one process.")
    if members.info.moving and layout.replicas * world.size > 1:
        raise UserError(
            f"{config.worker} would not average {members.info.moving[0]} over the copies of the model. "
            "Train one copy, or a model without BatchNorm."
        )
    if training.data.task == "language":
        raise UserError(
            f"{config.worker} has no loss over tokens here. Train a language model on Lockstep's own engines."
        )
    if members.setup.freeze:
        raise UserError(f"{config.worker} builds the model itself. Freeze in its constructor, and drop model.freeze.")
    if training.data.has_ignored:
        raise UserError(
            f"{config.worker} cannot weigh micro-batches by their labels. Leave out the samples labelled -100."
        )
    environment: dict[str, str] = {}
    if isinstance(accelerator, Ipu):
        settings = _ipu_settings(config, accelerator, training.loader)
    else:
        own = dist_env()
        device = accelerator.index + (own.local_rank if own else 0)
        settings = {
            "level": config.precision.level,
            "layers": list(functional.network.layers),
            "bf16": functional.network.precision.half is not None,
            "device": device,
            "zero": zero_settings(config, world.size),
            "ranks": world.size,
        }
        environment = _rendezvous(world, device) if settings["zero"] else {}
    worker = Worker(config.worker, accelerator.python, environment)
    log.info(f"worker     {config.worker} under Python {worker.versions['python']}, torch {worker.versions['torch']}")
    optimizer = members.optimizer(0, members.models.create(0))
    worker.call("start", task=vars(_task(config, training, spec, optimizer)), **settings)

    def rate(done: int) -> float:
        return config.optimizer.lr * members.settings.schedule.at(done, members.limits(0).warmup_steps)

    seeds = StepSeeds(members.models.seed(0), functional.network.device, world.rank)
    return WorkerEngine(worker, training.engine, functional, rate, seeds, layout if config.layout.used else None, world)


def _task(config: Config, training: Training, spec: ModelSpec, scheduled: ScheduledOptimizer) -> WorkerTask:
    network = training.execution.network
    optimizer = scheduled.optimizer
    arguments = {key: value for key, value in optimizer.defaults.items() if key in _ARGUMENTS}
    if "max_weight_norm" in arguments:
        arguments["max_weight_norm"] = arguments["max_weight_norm"] or torch.finfo(torch.float32).max
    groups = [
        {"params": [name for name in own.names if name in network.shapes], "weight_decay": group["weight_decay"]}
        for own, group in zip(scheduled.groups or (), optimizer.param_groups, strict=True)
    ]
    unreached = training.members.info.unreached
    return WorkerTask(
        model_spec=asdict(replace(spec, file=spec.file and COPIES.get(spec.file, spec.file))),
        signature=asdict(network.signature),
        seed=config.seed,
        weights=plain_weights(training.engine),
        loss_kind=training.data.task,
        optimizer=config.optimizer.name,
        arguments=arguments,
        param_groups=[group for group in groups if group["params"]],
        clip_norm=config.train.clip_norm,
        in_eval_mode=[name for name, module in network.model.named_modules() if not module.training],
        captured=[name for name in network.shapes if network.recorder and name not in unreached],
    )


def _ipu_settings(config: Config, accelerator: Ipu, loader: BatchSource) -> dict[str, Any]:
    first, last = loader.batch(1), loader.batch(loader.steps_per_epoch)
    if first.shard.total != last.shard.total or first.shard.total % config.train.accumulate:
        samples = first.shard.total * (loader.steps_per_epoch - 1) + last.shard.total
        raise UserError(
            f"An IPU's program has one batch size, and {samples} training samples leave a last batch of "
            f"{last.shard.total}. Add train.drop_last=true, or choose a train.batch_size that divides them."
        )
    inputs, targets = first.member(0)
    layout = asdict(config.layout.built(config.train.accumulate))
    return {"layout": layout, "simulator": accelerator.simulator, "inputs": inputs, "targets": targets}


def _rendezvous(world: World, device: int) -> dict[str, str]:
    """The workers make a process group of their own, on a free port of the first rank's host."""
    address = meeting_point()[0] if world.size > 1 else "127.0.0.1"
    port = None if world.rank else free_port(address)
    values = {"RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_RANK": device, "MASTER_ADDR": address}
    values |= {"MASTER_PORT": world.gather(port)[0], "TORCHELASTIC_USE_AGENT_STORE": False}
    return {name: str(value) for name, value in values.items()}
