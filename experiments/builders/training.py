"""From the configs of the jobs that train together to their `Setup`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn

from lockstep.core.world import ALONE, World
from lockstep.data.augment import Augmentation
from lockstep.data.vocabulary import Vocabulary
from lockstep.experiments.builders.datasets import build_data
from lockstep.experiments.builders.engines import build_sharding, can_compile
from lockstep.experiments.builders.heads import sparing_the_head
from lockstep.experiments.builders.losses import build_loss
from lockstep.experiments.builders.machine import build_device
from lockstep.experiments.builders.modules import chosen_output, model_spec
from lockstep.experiments.builders.optimizers import build_optimizer
from lockstep.experiments.builders.precisions import build_precision
from lockstep.experiments.builders.vendors import in_worker
from lockstep.experiments.config.conflicts import check
from lockstep.experiments.schema import Config
from lockstep.training.assembly import Training, assemble
from lockstep.training.setup import Job, Setup


def build(
    configs: Sequence[Config],
    world: World = ALONE,
    initialize: Callable[[int, nn.Module], None] | None = None,
    capture: bool = False,
    trains: bool = True,
    vocabulary: Vocabulary | None = None,
) -> Training:
    """One engine for all members of `configs`, which differ only where a stack allows. `Setup` explains the rest."""
    config, train = configs[0], configs[0].train
    device = build_device(config.accelerator, train.deterministic)
    stacked = len(configs) * len(config.ensemble.members) > 1 or config.layout.used
    precision = build_precision(config, device, stacked)
    data = build_data(config, vocabulary)
    check(config, (list(data.input_shape), len(data.classes)))
    spec = model_spec(config, data.info())
    setup = Setup(
        model=spec,
        data=data,
        jobs=[_job(each) for each in configs],
        output=chosen_output(config),
        loss=build_loss(config.loss, len(data.classes) or 1, device),
        task_is_chosen=config.task != "auto",
        batch_size=train.batch_size,
        accumulate=train.accumulate,
        epochs=train.epochs,
        eval_batch_size=train.eval_batch_size,
        augmentation=Augmentation(config.data.crop, config.data.flip, config.data.mixup),
        decay=config.schedule.name,
        cooldown=config.schedule.cooldown,
        warmup=config.schedule.warmup,
        ema=train.ema,
        members=config.ensemble.members,
        sampling=config.ensemble.sampling,
        folds=config.ensemble.size,
        data_seed=config.data.seed,
        layout=config.layout.built(train.accumulate) if config.layout.used else None,
        precision=sparing_the_head(precision, config, spec),
        backend=config.precision.backend,
        device=device,
        shard=build_sharding(config, world),
        compile=can_compile(config) and train.compile,
        functional=config.worker is not None,
        initialize=initialize,
        capture=capture,
        divides_members=config.engine.name == "auto",
        sync_batchnorm=train.sync_batchnorm,
        trains=trains,
    )
    training = assemble(setup, world)
    if config.worker:
        return replace(training, execution=replace(training.execution, engine=in_worker(config, training, spec, world)))
    return training


def _job(config: Config) -> Job:
    train = config.train
    optimizer = build_optimizer(config.optimizer)
    return Job(optimizer, config.seed, train.clip_norm, config.schedule.warmup_steps, train.label_smoothing)
