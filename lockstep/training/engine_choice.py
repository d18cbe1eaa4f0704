"""Choosing and building the engine: the plain one wherever it can, and the others for what needs them.

A `Workload` estimates from its shapes what a training costs on a CPU, to choose between ways to the same result. No
timing enters, so the same command chooses alike each time. The constants were fitted to MLPs, CNNs, ViTs and GPTs on
one AVX2 core. They put a step within about a factor of two, and only their ratios matter much.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError
from lockstep.core.rank_order import one_rank_at_a_time
from lockstep.core.world import ALONE, World
from lockstep.engines.compiling import compile_full_batches, should_replay
from lockstep.engines.data_parallel import DataParallel
from lockstep.engines.engine import Engine, JoinedEngine, own_members
from lockstep.engines.functional import FunctionalModel, Hyperparameters, InitialState, hyperparameters_of
from lockstep.engines.memory import Footprint, block_size, release_memory
from lockstep.engines.plain import ModelEngine, PlainEngine
from lockstep.engines.sharded.engine import ShardedEngine, Sharding, Shards
from lockstep.engines.sharded.zero import ZeroShards
from lockstep.engines.stack.engine import StackedEngine
from lockstep.engines.stack.kernels import FEWEST_BYTES
from lockstep.engines.stack.narrow import is_narrow
from lockstep.engines.stack.vmapping import CannotVmap
from lockstep.modules.attributes import fingerprints, hook_count
from lockstep.modules.info import ModelInfo
from lockstep.modules.noise import StepSeeds
from lockstep.modules.tensors import named_tensors
from lockstep.optim.groups import ParamGroup
from lockstep.optim.rules import LambRule, SgdRule
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.policy import Precision
from lockstep.precision.wrapper import PrecisionWrapper
from lockstep.replicas.engine import LocalReplicas, ReplicaEngine
from lockstep.tasks.classification import Classification
from lockstep.training.members import MemberFactory
from lockstep.training.preflight.vmap import try_vmap

# In seconds.
_STEP = 4e-4  # of Python, in any step
_OPERATION = 3e-5  # of Python, for each operation with its backward pass
_ACTIVATION = 2e-9  # of arithmetic, for each byte that is kept for the backward pass
_WEIGHT = 1e-10  # of arithmetic, for each weight and sample
_STACKED_ACTIVATION = 4.5e-10  # more in a stack, whose tensors do not stay in the cache
_STACKED_WEIGHT = 1e-8  # more in a stack, whose optimizer is not fused
_WORTHWHILE = 1.0  # the least that members must save to take turns

_VMAP = 3.5  # times the Python of a plain step, for all members of a block
_QUANTIZED = 2  # times the cost in fp32
_THREAD_SCALING = 0.7  # arithmetic is faster by the number of threads to this power, and Python is not


@dataclass(frozen=True)
class Workload:
    """Of one member. Any number of them may train together."""

    info: ModelInfo
    footprint: Footprint
    steps: int  # that the schedule spans
    passes: int  # in a step
    batch_size: int
    quantized: bool
    compiles: Callable[[int], bool]  # whether a stack of so many members is compiled
    stack: bool | Literal["auto"]  # the user's choice
    forced_turns: str | None = None  # why the data or the schedule allows no stack

    @property
    def is_tiny(self) -> bool:
        """Whether a member's arithmetic takes less time than the Python that any step runs."""
        return self._arithmetic_seconds < _STEP

    @property
    def is_small(self) -> bool:
        """Whether a stack adds little to a member's arithmetic, beside the Python that it spares the member."""
        return self._stacking_seconds < self._python_seconds / 2

    @property
    def _python_seconds(self) -> float:
        return _STEP + _OPERATION * self.info.operations * self.passes

    @property
    def _stacking_seconds(self) -> float:
        activations = self.info.activation_bytes * self.batch_size
        return _STACKED_ACTIVATION * activations + _STACKED_WEIGHT * self.info.parameters

    @property
    def _arithmetic_seconds(self) -> float:
        return (_ACTIVATION * self.info.activation_bytes + _WEIGHT * self.info.parameters) * self.batch_size

    def reason_for_turns(self, members: int) -> str | None:
        """None if a stack is to be tried. Compiling wins back what a stack loses."""
        if self.forced_turns:
            return self.forced_turns
        if self.stack != "auto":
            return None if self.stack else "launcher.stack=false"
        saved = self.steps * (self._step_seconds(members, 1, True) - self._step_seconds(members, 1, False))
        if saved < _WORTHWHILE or self.compiles(members):
            return None
        return f"vmap would be slower for {members} members of this size"

    def is_stacked(self, members: int) -> bool:
        return members > 1 and not self.info.vmap_obstacle and not self.reason_for_turns(members)

    def step_seconds(self, members: int, threads: int) -> float:
        return self._step_seconds(members, threads, self.is_stacked(members))

    def _step_seconds(self, members: int, threads: int, stacked: bool) -> float:
        python = self._python_seconds
        arithmetic = self._arithmetic_seconds
        if stacked:
            python *= _VMAP * math.ceil(members / block_size(self.footprint, torch.device("cpu"), members))
            arithmetic += self._stacking_seconds
        else:
            python *= members
        return (python + members * arithmetic / threads**_THREAD_SCALING) * (_QUANTIZED if self.quantized else 1)


@dataclass(frozen=True)
class Execution:
    engine: Engine
    functional: FunctionalModel  # the first member's
    compiled: bool
    in_turn: str | None = None  # why the members or replicas take turns, if they do
    optimizers: dict[int, ScheduledOptimizer | None] = field(default_factory=dict)  # of this rank's unstacked members

    @property
    def network(self) -> PrecisionWrapper:
        return self.functional.network

    @property
    def schedulers(self) -> dict[int, Any]:
        return {member: own.scheduler for member, own in self.optimizers.items() if own and own.scheduler}


def build_engine(
    members: MemberFactory,
    footprint: Footprint,
    batch: tuple[Inputs, Tensor],
    micro_batches: Collection[int],
    batch_size: int,
    compiles: Callable[[Precision, int], bool],
    world: World,
    member_world: World = ALONE,
    in_turn: str | None = None,
) -> Execution:
    """`batch` is one for a trial of vmap, in each of the sizes of `micro_batches`.

    `compiles` says whether to compile a step of a precision and a number of members. The ranks of `world` divide
    each batch. Those of `member_world` divide the members. `in_turn` is a
    reason not to try vmap.
    """
    setup = members.setup
    if setup.size == 1 and not setup.layout:
        compile = compiles(members.precision, 1)
        if setup.shard:
            return _sharded(members, setup.shard, compile, world)
        return _one_model(members, 0, compile, world)

    rows = LocalReplicas(setup.layout, world).count if setup.layout else setup.size
    own = own_members(setup.size, member_world)
    stack = _for_vmap(members, footprint)
    reason = None
    try:
        if in_turn:
            raise CannotVmap(in_turn)
        stack, noisy = try_vmap(stack, *batch, micro_batches)
        compile = compiles(stack.precision, rows)
        if setup.layout:
            return _replicas(stack, compile, world)
        stacked = _stacked(stack, own, footprint, batch_size if compile else None, noisy, world)
    except CannotVmap as obstacle:
        reason = str(obstacle)
    reason = next(filter(None, member_world.gather(reason)), None)  # one rank's members may be all that differ
    if reason is None:
        joined = JoinedEngine([stacked.engine], own, member_world)
        return replace(stacked, engine=joined) if member_world.size > 1 else stacked
    compile = compiles(members.precision, 1)
    if setup.layout:
        return _replicas(members, compile, world, reason)
    each = [_one_model(members, member, compile, world) for member in own]
    engine = JoinedEngine([one.engine for one in each], own, member_world)
    optimizers = {member: one.optimizers[member] for member, one in zip(own, each, strict=True)}
    return Execution(engine, each[0].functional, compile, reason, optimizers)


def _for_vmap(members: MemberFactory, footprint: Footprint) -> MemberFactory:
    setup = members.setup
    settings = members.settings
    if isinstance(settings.task, Classification):
        settings = replace(settings, task=replace(settings.task, without_indexing=True))
    precision = setup.precision.on(setup.device, setup.backend, stacked=True)
    kernels = setup.device.type == "cpu" and footprint.activations >= FEWEST_BYTES
    return replace(members, settings=settings, precision=precision, stack_kernels=kernels)


def _seeds(members: MemberFactory, member: int, world: World) -> StepSeeds:
    return StepSeeds(members.models.seed(member), members.setup.device, world.rank)


def _one_model(members: MemberFactory, member: int, compile: bool, world: World) -> Execution:
    seeds = _seeds(members, member, world)
    make_engine: Callable[..., Engine]
    if members.precision.level or members.setup.functional:
        model = members.functional(members.prepared(member), members.groups(range(member, member + 1)))
        start = members.start(model, member)
        model.bind(start.state)
        parallel = DataParallel(model.network, world, overlap=False) if world.size > 1 else None
        make_engine = partial(ModelEngine, compile=compile)
    else:
        module = members.models.create(member).to(members.setup.device)
        optimizer = members.optimizer(member, module)
        limits = members.limits(member)
        model = FunctionalModel(members.network(module), members.settings, None, bool(limits.clip_norm))
        # DDP takes one gradient for each weight in a pass. The choice moves the messages, and changes no result.
        parallel = DataParallel(model.network, world, not members.info.accumulates_twice) if world.size > 1 else None
        state = model.start(named_tensors(module), seeds.seed)
        start = InitialState(state, hyperparameters_of(optimizer, limits, by_rule=False), optimizer)
        make_engine = PlainEngine
    if compile:
        compile_full_batches(model.network, members.settings.micro_batch)
    return Execution(make_engine(model, start, seeds, parallel), model, compile, optimizers={member: start.optimizer})


def _stacked(
    members: MemberFactory, own: range, footprint: Footprint, compiled_size: int | None, noisy: bool, world: World
) -> Execution:
    setup = members.setup
    groups = members.groups(range(0, setup.size, len(setup.members)))
    first = members.prepared(0)
    like = fingerprints(first)
    functional = members.functional(first, groups)
    narrow = bool(compiled_size and groups) and is_narrow(members.info.largest_linear, members.precision, setup.device)
    start = partial(members.start, functional, like=like)
    block = block_size(footprint, setup.device, len(own), in_cache=narrow)
    seeds = [_seeds(members, member, world) for member in own]
    replays = compiled_size is None and should_replay(setup.compile, setup.device, members.settings.last_step)
    engine = StackedEngine(functional, lambda row: start(own[row]), seeds, block, noisy, compiled_size, narrow, replays)
    return Execution(engine, functional, compiled_size is not None)


def _replicas(members: MemberFactory, compile: bool, world: World, in_turn: str | None = None) -> Execution:
    assert members.setup.layout
    replicas = LocalReplicas(members.setup.layout, world)
    functional = members.functional(members.prepared(0), members.groups(range(1)))
    local = range(replicas.own.start, replicas.own.stop) if in_turn else ()
    own = [members.functional(members.prepared(0, replica), functional.groups) for replica in local]
    for each in own if compile else ():
        compile_full_batches(each.network, members.settings.micro_batch)
    start = partial(members.start, functional, 0)
    engine = ReplicaEngine(functional, start, _seeds(members, 0, world), replicas, compile and not in_turn, own)
    return Execution(engine, functional, compile, in_turn)


def _sharded(members: MemberFactory, sharding: Sharding, compile: bool, world: World) -> Execution:
    """A host holds the model once, it is divided, and only then it gets its moments."""
    from lockstep.engines.sharded.fsdp import DTensorOptimizer, FsdpShards  # which torch is slow to load

    release_memory(members.info.parameters)
    build = partial(_undivided, members, sharding)
    network, groups, numbers = one_rank_at_a_time(build) if sharding.divides_weights else build()
    shapes = {name: weight.shape for name, weight in network.model.named_parameters()}
    shards: Shards
    if sharding.deepspeed:
        shards = ZeroShards(network, sharding.deepspeed)
    else:
        shards = FsdpShards(network, members.info.self_contained, sharding.reduce_micro_batches)
    release_memory(members.info.parameters)

    job = members.models.job(0)
    optimizer = None
    if groups is None:
        parts = network.model, job.optimizer, members.setup.scheduler
        optimizer = ScheduledOptimizer(*parts) if sharding.deepspeed else DTensorOptimizer(*parts, shards.starts)
    model = FunctionalModel(network, members.settings, groups, bool(job.clip_norm), shards.shard_group, shards.starts)
    seeds = _seeds(members, 0, world)
    device = shards.pieces[next(iter(network.shapes))].device  # the host, if DeepSpeed offloads
    state = model.start(named_tensors(network.model) | shards.pieces, seeds.seed, update_device=device)
    if compile:
        units = shards.gathering if sharding.divides_weights else None
        compile_full_batches(network, members.settings.micro_batch, units)
    start = InitialState(state, numbers, optimizer)
    engine = ShardedEngine(model, shards, start, shapes, seeds, members.models.example)
    return Execution(engine, model, compile, optimizers={0: optimizer})


def _undivided(
    members: MemberFactory, sharding: Sharding
) -> tuple[PrecisionWrapper, list[ParamGroup] | None, Hyperparameters]:
    """Every rank runs the real constructor, for all that it makes beside the weights.

    If those are to be divided, only rank 0 keeps their values. It hands them out as the library cuts them.
    """
    model = members.models.create(0).to(members.setup.whole_model_device)
    hooks = hook_count(model)
    optimizer = members.optimizer(0, model)  # whose factory may freeze some of the model
    if optimizer.needs_closure or hook_count(model) != hooks:
        kind = type(optimizer.optimizer).__name__
        raise UserError(
            f"{kind} needs a closure, or hooks into the model, which FSDP2 and ZeRO cannot follow. Use engine=ddp."
        )
    by_rule = _shards_need_rules(members, sharding, optimizer)
    half = members.precision.half and replace(members.precision.half, casts_weights=not sharding.divides_weights)
    network = replace(members, precision=replace(members.precision, half=half, stays_wide=True)).network(model)
    if sharding.divides_weights and World.current().rank:
        for weight in model.parameters():
            weight.data = weight.new_zeros(()).expand(weight.shape)
        release_memory(members.info.parameters)
    return network, optimizer.groups if by_rule else None, hyperparameters_of(optimizer, members.limits(0), by_rule)


def _shards_need_rules(members: MemberFactory, sharding: Sharding, optimizer: ScheduledOptimizer) -> bool:
    """Only the rules keep moments at a storage level, send LAMB's norms in one message, and skip SGD on a device."""
    rules = [group.rule for group in optimizer.groups or ()]
    kind = type(optimizer.optimizer).__name__
    in_pieces = bool(sharding.deepspeed or members.precision.level)
    if not rules and in_pieces and sharding.zero_stage != 0:
        raise UserError(
            f"ZeRO-1 to ZeRO-3, and FSDP2 at a precision.level, hand out pieces of tensors, which {kind} may take for "
            "whole ones. Use engine=ddp, or engine=fsdp without a level."
        )
    better = LambRule if members.setup.device.type == "cpu" else LambRule | SgdRule
    return any(in_pieces or isinstance(rule, better) for rule in rules)
