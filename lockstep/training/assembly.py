"""From a `Setup`, and any checkpoints, to a training that is ready to step: task, batches, preflight and engine."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from lockstep.core.batch import BatchShard, EvalSplit
from lockstep.core.errors import UserError, some
from lockstep.core.pieces import cut_like, host_copy, joined
from lockstep.core.randomness import member_seed
from lockstep.core.trees import select, under
from lockstep.core.world import ALONE, World
from lockstep.data.dataset import DataSet
from lockstep.data.loader import BatchLoader, BatchSource, Sampler, Stream, bytes_per_member
from lockstep.data.source import UsersLoader
from lockstep.engines.compiling import should_compile
from lockstep.engines.engine import Engine, PhasedEngine, StepSettings, concatenate, own_members
from lockstep.engines.memory import check_memory
from lockstep.engines.sync_batch_norm import synchronize, training_batch_norms
from lockstep.migration.checkpoints import upgrade_state
from lockstep.modules.info import ModelInfo
from lockstep.optim.scheduled import Schedule, Schedulers
from lockstep.precision.casts import DELAYED
from lockstep.precision.context import Clock
from lockstep.precision.coverage import Coverage
from lockstep.precision.recipes import first_steps
from lockstep.precision.wrapper import PrecisionWrapper
from lockstep.replicas import layout as layouts
from lockstep.runs.checkpoints import BEST, Checkpoint
from lockstep.tasks.classification import Classification
from lockstep.tasks.objective import LossOnly
from lockstep.tasks.task import BUILT_IN, Task
from lockstep.training.engine_choice import Execution, Workload, build_engine
from lockstep.training.members import MemberFactory
from lockstep.training.preflight.model import try_model, try_training
from lockstep.training.setup import Setup, choose_task

_ANY_SIZE = 2**31
# A job keeps no momentum at 0, unless it shares a stack with one that needs it. The others may come late, or be
# newer than the checkpoint.
_OPTIONAL = ("moments/", "parameter_steps/", "serialized/model", "rounding_seed")


@dataclass(frozen=True)
class Training:
    execution: Execution
    loader: BatchSource
    members: MemberFactory
    data: DataSet  # as the model gets it
    steps: int  # that the schedule spans
    notes: list[str]  # for the user, on what was chosen or found
    warnings: list[str]
    coverage: Coverage | None  # of an 8- or 4-bit precision, over all steps
    batch_world: World  # the ranks that divide each batch, which ranks that divide the members do not
    workload: Workload
    eval_batch_size: int
    schedulers: Schedulers | None

    @property
    def engine(self) -> Engine:
        return self.execution.engine

    @property
    def task(self) -> Task:
        return self.members.settings.task

    @property
    def splits(self) -> dict[str, EvalSplit]:
        """What there is to score, by name."""
        return self.loader.splits(self.eval_batch_size)

    def trained_on(self, steps: int) -> dict[str, int | None]:
        """How much data each member has had after so many steps."""
        samples = self.loader.samples_in(steps)
        is_text = self.data.task == "language" and samples is not None
        return {"samples": samples} | ({"tokens": samples * self.data.train.labels.shape[1]} if is_text else {})

    @property
    def seeds(self) -> list[list[int]]:
        """The seeds of each job's members."""
        setup = self.members.setup
        return [[member_seed(job.seed, k) for k in setup.members] for job in setup.jobs]


def assemble(setup: Setup, ranks: World = ALONE) -> Training:
    setup = replace(setup, data=setup.data.to(setup.device))
    by_member = setup.divides_members and not setup.layout and 1 < ranks.size <= setup.size
    world, member_world = (ALONE, ranks) if by_member else (ranks, ALONE)
    own = own_members(setup.size, member_world)
    choose_task(setup)  # which may refuse before any model is built
    loader = _loader(setup, world)
    batch_size = loader.batch_size
    micro_batches = _micro_batch_sizes(setup, loader.batch_sizes, world)
    iterations = setup.layout.iterations if setup.layout else 1
    steps = loader.steps_per_epoch * (1 if setup.data.is_endless else setup.epochs)
    warmup = setup.warmup if any(job.warmup_steps for job in setup.jobs) else None
    schedule = Schedule(setup.decay, warmup, steps * iterations, setup.cooldown)
    last = steps if setup.max_steps is None else min(steps, setup.max_steps)

    notes: list[str] = []
    warnings: list[str] = []
    smallest = min(2, *micro_batches)
    setup, models, info = try_model(setup, smallest, notes)
    task = choose_task(setup)
    settings = StepSettings(
        task, max(micro_batches), schedule, setup.ema, health_every=setup.health_every, last_step=last * iterations
    )
    if isinstance(task, LossOnly) or info.mixes_samples:  # whose score may depend on a sample's neighbours
        setup = replace(setup, eval_batch_size=min(setup.batch_size // setup.accumulate, batch_size) or 1)
    data = setup.data
    clock = Clock(first_steps(setup.precision.rules))
    members = MemberFactory(models, info, settings, setup.precision.on(setup.device, setup.backend), clock)
    footprint = members.footprint(bytes_per_member(data, batch_size, setup.eval_batch_size))
    rows = layouts.per_rank(setup.layout, world.size) if setup.layout else len(own)
    if rows > 1:
        check_memory(footprint, setup.device, rows, "Lower ensemble.size or, in a fused sweep, launcher.max_jobs.")

    if not loader.is_regular and setup.accumulate == 1:
        members = replace(members, settings=replace(settings, micro_batch=_ANY_SIZE))

    # Now that the members fit, each gets its stream, with the inputs as the model takes them.
    loader = replace(loader, data=data, streams=_streams(setup, setup.size))
    trial_loader = loader.of_members(range(1))
    batch = trial_loader.batch(1).member(0)
    counted = setup.run_trial(partial(try_training, setup, members, trial_loader, batch, smallest, notes))
    if counted:
        members = replace(members, info=replace(info, calls=counted.calls))
    notes += _findings(info, task)
    if world.size > 1 and any(cast.rounds and cast.scale != DELAYED for cast, _ in members.precision.matmuls):
        notes.append("Each rank takes its scales from its own samples, as a micro-batch does, and so rounds otherwise.")

    values = batch_size * math.prod(data.input_shape)
    ahead = round(steps * setup.compiled_share)
    compiles = partial(should_compile, setup.compile, device=setup.device, steps=ahead, batch_values=values)
    turns = None
    if setup.scheduler or not loader.is_regular:
        turns = "each has a scheduler of its own" if loader.is_regular else "a DataLoader's batches may differ in shape"
    workload = Workload(
        info,
        footprint,
        steps,
        passes=setup.accumulate,
        batch_size=math.ceil(batch_size / world.size),
        quantized=bool(members.precision.recipe),
        compiles=partial(compiles, members.precision),
        stack=setup.stack,
        forced_turns=turns,
    )
    if setup.size > 1 and not setup.layout and (setup.device.type == "cpu" or setup.stack is False):
        turns = workload.reason_for_turns(math.ceil(setup.size / member_world.size))
    execution = build_engine(members, footprint, batch, micro_batches, batch_size, compiles, world, member_world, turns)
    notes += _settle_batch_norm(setup, execution.network, loader.batch_sizes, settings.micro_batch, world)
    if by_member:
        loader = loader.of_members(own)
    if len(clock.first_steps) > 1:
        execution = replace(execution, engine=PhasedEngine(execution.engine, clock, iterations))
        if setup.trains and clock.first_steps[-1] > steps:
            notes.append(f"A rule starts at step {clock.first_steps[-1]}, and training ends at step {steps}.")
    coverage = execution.network.coverage(counted, last, setup.trains) if counted else None
    if coverage and (low := coverage.warning()):
        warnings.append(low)
    schedulers = _schedulers(setup, execution, loader) if setup.scheduler else None
    if schedulers:
        notes.append(f"The scheduler steps after every {setup.schedule_every}, which schedule.every can change.")
    facts = (steps, notes, warnings, coverage, world, workload, setup.eval_batch_size)
    return Training(execution, loader, members, data, *facts, schedulers)


def _loader(setup: Setup, world: World) -> BatchSource:
    """At first it serves one member, since there may be more than the memory holds."""
    data = setup.data
    if data.source:
        return UsersLoader(data, _streams(setup, 1), data.source, setup.max_steps, world=world)
    folds = (setup.folds or len(setup.members)) if setup.sampling == "kfold" else None
    sampler = Sampler(data.train.size, setup.sampling == "bootstrap", folds, setup.data_seed, data.lineage.groups)
    size = setup.batch_size * (setup.layout.iterations if setup.layout else 1)
    parts = sampler, size, setup.augmentation, setup.drop_last
    return BatchLoader(data, _streams(setup, 1), *parts, world=world, whole_batches=bool(setup.layout))


def _streams(setup: Setup, count: int) -> list[Stream]:
    shared = setup.sampling == "shared"
    return [
        Stream(member_seed(job.seed, 0 if shared else k), k if setup.sampling == "kfold" else 0, job.label_smoothing)
        for job in setup.jobs[:count]
        for k in setup.members[:count]
    ]


def _schedulers(setup: Setup, execution: Execution, loader: BatchSource) -> Schedulers:
    by_epoch = setup.schedule_every == "epoch"
    found = Schedulers(execution.schedulers, loader.steps_per_epoch if by_epoch else 1)
    if by_epoch and setup.data.is_endless:
        raise UserError("This stream has no epochs, after which the scheduler could step. Add schedule.every=step.")
    if found.need_scores and not setup.data.val:
        raise UserError("This scheduler follows a score, and there is no validation split. Add data.val_fraction=0.1.")
    return found


def _micro_batch_sizes(setup: Setup, batch_sizes: set[int], world: World) -> set[int]:
    """Every number of samples that the model will get in a training pass."""
    if setup.layout:
        sizes = {layouts.micro_batch(setup.layout, max(batch_sizes))}
        try:
            sizes.add(layouts.micro_batch(setup.layout, min(batch_sizes)))
        except UserError as error:
            raise UserError(f"{error} It is the short last batch of an epoch: add train.drop_last=true.") from None
        if len(sizes) > 1 and setup.accumulate > 1:
            raise UserError(
                f"A layout that accumulates needs equal batches, and the last of an epoch has {min(batch_sizes)} "
                f"samples, not {max(batch_sizes)}. Add train.drop_last=true."
            )
        return sizes
    most = math.ceil(min(math.ceil(setup.batch_size / setup.accumulate), max(batch_sizes)) / world.size)
    shards = (BatchShard(size, World(rank, world.size)) for size in batch_sizes for rank in range(world.size))
    return {samples.stop - samples.start for shard in shards for samples, _ in shard.micro_batches(most)}


def _findings(info: ModelInfo, task: Task) -> list[str]:
    notes = []
    if info.trainable < info.parameters:
        notes.append(f"{info.trainable:,} parameters train, and {info.parameters - info.trainable:,} are frozen.")
    if info.frozen:
        notes.append(f"These are frozen, and stay in evaluation mode: {some(info.frozen)}.")
    if info.unreached:
        layers = dict.fromkeys(name.rpartition(".")[0] or name for name in info.unreached)
        notes.append(f"A trial pass gave no gradient to {some(layers)}. They train only in steps that reach them.")
    if isinstance(task, Classification) and task.weights is not None:
        weights = zip(task.classes, task.weights.tolist(), strict=True)
        notes.append(f"Class weights: {some(f'{weight:.3g} for {name}' for name, weight in weights)}.")
    if isinstance(task, Classification) and task.metric and task.metric in BUILT_IN.values():
        of = f"that of the class {task.classes[1]}" if len(task.classes) == 2 else "the mean over the classes"
        notes.append(f"The {task.metric.name.upper()} is {of}.")
    return notes


def _settle_batch_norm(
    setup: Setup, network: PrecisionWrapper, batch_sizes: Collection[int], micro_batch: int, world: World
) -> list[str]:
    """BatchNorm sees only the samples of its own pass, so a batch that is cut into parts is another training.

    Synchronise it over the ranks. Gives a note if micro-batches or replicas leave it less than a batch.
    """
    layers = training_batch_norms(network.model)
    if not (layers and setup.trains):
        return []
    seen = micro_batch
    # A layout defines what each replica sees, and the reference of a parity check normalises by rank.
    is_wanted = setup.sync_batchnorm is True or (setup.sync_batchnorm and not (setup.layout or setup.capture))
    if is_wanted and (world.size > 1 or setup.layout):
        if setup.size > 1 or setup.layout or setup.capture:
            raise UserError(
                "BatchNorm can be synchronised only for one model, without a layout and outside a parity check. "
                "To normalise over each rank's own samples, which is another training, add train.sync_batchnorm=false."
            )
        for size in batch_sizes:  # a rank that has run out borrows a sample, which must not count in the statistics
            last_rank = BatchShard(size, World(world.size - 1, world.size))
            if not all(share for _, share in last_rank.micro_batches(micro_batch)):
                raise UserError(
                    f"To synchronise BatchNorm every rank needs samples in every pass, and a batch of {size} leaves "
                    "one without. Add train.drop_last=true, choose another train.batch_size, or add "
                    "train.sync_batchnorm=false."
                )
        synchronize(network, layers, world)
        seen *= world.size
    whole = min(setup.batch_size, max(batch_sizes))
    return [f"BatchNorm normalises over {seen} samples at a time, of a batch of {whole}."] if seen < whole else []


def resume(training: Training, checkpoints: Sequence[Checkpoint]) -> None:
    """Load the engine, and leave in each checkpoint only this rank's part of its best weights. That frees the rest."""
    training.engine.load(stored_state(checkpoints, training))
    has_best = any(name.startswith(BEST) for checkpoint in checkpoints for name in checkpoint.tensors)
    weights = training.engine.own_weights() if has_best else {}
    for checkpoint in checkpoints:
        best = under(BEST, checkpoint.tensors)
        checkpoint.tensors.clear()
        for name, tensor in best.items():
            checkpoint.tensors[BEST + name] = host_copy(cut_like(tensor, weights.get(name)))


def stored_state(checkpoints: Sequence[Checkpoint], training: Training) -> dict[str, Any]:
    """The state of an engine that trains these runs together. Only a sharded one is left tensors in pieces."""
    own = training.engine.own_state()
    is_sharded = training.members.setup.shard is not None
    fresh: dict[str, Any] = {name: t.cpu() if isinstance(t, Tensor) else t for name, t in own.items()}
    size = len(fresh["steps"]) // len(checkpoints)
    parts = []
    for job, checkpoint in enumerate(checkpoints):
        blank = fresh if is_sharded else select(fresh, slice(job * size, (job + 1) * size))
        stored: dict[str, Any] = {
            name: t if is_sharded else joined(t) for name, t in checkpoint.tensors.items() if not name.startswith(BEST)
        }
        spare = partial(training.members.spare_optimizer, job * size)
        stored = upgrade_state(checkpoint.format_version, stored, blank, training.execution.network, spare)
        stored = {name: tensor for name, tensor in blank.items() if name.startswith(_OPTIONAL)} | stored
        for name in stored | blank:
            resized = name.startswith(("buffers/", "serialized/"))  # by training itself
            fits = name in stored and (resized or name not in blank or stored[name].shape == blank[name].shape)
            if not fits or (name.startswith("weights/") and name not in blank):
                raise UserError(
                    f"The checkpoint does not fit the model at '{name}'. If the model's code has changed, restore it "
                    "or choose another output_dir."
                )
        parts.append(stored)
    return concatenate(parts) if len(parts) > 1 else parts[0]
