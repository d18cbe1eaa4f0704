"""From the configs of the jobs that train together to their `Setup`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import nn

from lockstep.core.errors import UserError
from lockstep.core.world import ALONE, World
from lockstep.data.augment import Augmentation
from lockstep.data.dataset import DataSet
from lockstep.experiments.builders.datasets import build_data, check_same_data
from lockstep.experiments.builders.losses import build_loss, build_metric, build_objective, chosen_metric
from lockstep.experiments.builders.machine import build_device, build_sharding
from lockstep.experiments.builders.modules import (
    check_depth,
    chosen_output,
    frozen_patterns,
    init_from,
    model_spec,
    sparing_the_head,
)
from lockstep.experiments.builders.optimizers import (
    build_optimizer,
    build_scheduler,
    check_rate_is_used,
    scheduler_period,
)
from lockstep.experiments.builders.precisions import build_precision
from lockstep.experiments.builders.starting_weights import (
    StartingWeights,
    about_timm_weights,
    about_unknown_normalization,
    check_unhashed_start,
    normalized,
)
from lockstep.experiments.builders.unused import check_keys_are_used
from lockstep.experiments.builders.vendors import in_worker
from lockstep.experiments.config.conflicts import PATIENCE_NEEDS_VALIDATION, check
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.model import Timm
from lockstep.training.assembly import Training, assemble
from lockstep.training.loop import LONGEST_LOG_INTERVAL
from lockstep.training.setup import Job, Setup


def build(
    configs: Sequence[Config],
    world: World = ALONE,
    initialize: Callable[[int, nn.Module], None] | None = None,
    capture: bool = False,
    trains: bool = True,
    data: DataSet | None = None,
    resumes: bool = False,
) -> Training:
    """One engine for all members of `configs`, which differ only where a stack allows. `Setup` explains the rest.

    If it `resumes`, a checkpoint has all its weights, and `model.init_from` need not exist any more.
    """
    config = configs[0]
    train = configs[0].train
    device = build_device(config.accelerator, train.deterministic)
    stacked = len(configs) * len(config.ensemble.members) > 1 or config.layout.used
    precision = build_precision(config, device, stacked)
    data = data or build_data(config)
    check_same_data(config, data, world)
    check_keys_are_used(config, data)
    check(config, (list(data.input_shape), len(data.classes)))
    if train.patience and not data.val:
        raise UserError(PATIENCE_NEEDS_VALIDATION)
    if train.restore_best is True and trains and not data.val:
        raise UserError("train.restore_best needs a validation split to find the best. Add data.val_fraction=0.2.")
    data_info = data.info()
    check_depth(config, data_info)
    spec = model_spec(config, data_info)
    start = None
    if (source := init_from(config)) and not (initialize or resumes):
        start = StartingWeights(source, config.ensemble.members, data_info, config.model.allow_random is True)
        check_unhashed_start(config, data_info)
    loss = build_loss(config.loss, data, device)
    objective = build_objective(config, data, loss, widens=precision.half is not None)
    scheduler = build_scheduler(config.schedule, chosen_metric(config, data)[1])
    # Under ZeRO-3 only single layers can be compiled, which may not pay, so `train.compile=auto` does not try.
    may_compile = not data.source and (config.zero_stage != 3 or train.compile is True)
    own_size = data.source and max(data.source.batch_sizes)  # a DataLoader's
    setup = Setup(
        model=spec,
        freeze=frozen_patterns(config),
        frozen_dropout=train.frozen_dropout is not False,
        data=normalized(config, data),
        jobs=[_job(each) for each in configs],
        output=chosen_output(config),
        objective=objective,
        loss=None if objective else loss,
        class_weights=train.class_weights,
        metric=build_metric(config, data),
        task_is_chosen=config.task != "auto",
        batch_size=own_size or train.batch_size,
        drop_last=train.drop_last,
        accumulate=train.accumulate,
        epochs=train.epochs,
        max_steps=train.max_steps,
        health_every=LONGEST_LOG_INTERVAL if train.log_every == "auto" else 1,
        eval_batch_size=own_size or train.eval_batch_size,
        augmentation=_augmentation(config),
        decay="constant" if config.schedule.name == "custom" else config.schedule.name,
        scheduler=scheduler if trains and not capture else None,  # a parity check takes its steps at optimizer.lr
        schedule_every=scheduler_period(config.schedule),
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
        compile=may_compile and train.compile,
        compiled_share=config.length_share if len(configs) > 1 else 1,  # a stack is another at each rung
        functional=config.worker is not None,
        initialize=start.load if start else initialize,
        capture=capture,
        divides_members=config.engine.name == "auto",
        stack=config.launcher.stacks,
        sync_batchnorm=train.sync_batchnorm,
        allow_side_effects=train.allow_side_effects,
        split_loss=train.split_loss is True,
        trains=trains,
        resumes=resumes,
    )
    training = assemble(setup, world)
    if setup.begins:
        new_model = partial(training.members.models.create, 0)
        setup.run_trial(partial(check_rate_is_used, configs, new_model))
    if start:
        notes = start.notes + about_unknown_normalization(config, data)
        training = replace(training, notes=notes + training.notes)
    elif isinstance(config.model, Timm) and not (initialize or resumes):
        training = replace(training, notes=about_timm_weights(config.model) + training.notes)
    if config.worker:
        return replace(training, execution=replace(training.execution, engine=in_worker(config, training, spec, world)))
    return training


def _job(config: Config) -> Job:
    train = config.train
    optimizer = build_optimizer(config.optimizer)
    return Job(optimizer, config.seed, train.clip_norm, config.schedule.warmup_steps, train.label_smoothing)


def _augmentation(config: Config) -> Augmentation:
    data = config.data
    shrunk_epochs = int(round(data.shrink_until * config.train.epochs, 6))  # in floats, 0.58 * 50 is just under 29
    return Augmentation(data.crop, data.flip, data.mixup, data.shrink, shrunk_epochs)
