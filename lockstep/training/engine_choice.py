"""Choosing and building the engine: the plain one wherever it can, and the others for what needs them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError
from lockstep.core.rank_order import one_rank_at_a_time
from lockstep.core.world import ALONE, World
from lockstep.engines.compiling import compile_full_batches, should_replay
from lockstep.engines.data_parallel import DataParallel
from lockstep.engines.engine import Engine
from lockstep.engines.functional import FunctionalModel, Hyperparameters, InitialState, hyperparameters_of
from lockstep.engines.members import JoinedEngine, own_members
from lockstep.engines.memory import Footprint, block_size, release_memory
from lockstep.engines.plain import ModelEngine, PlainEngine
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.sharded.engine import ShardedEngine, Sharding, Shards
from lockstep.engines.sharded.zero import ZeroShards
from lockstep.engines.stack.engine import StackedEngine
from lockstep.engines.stack.kernels import FEWEST_BYTES
from lockstep.engines.stack.narrow import is_narrow
from lockstep.engines.stack.vmapping import CannotVmap
from lockstep.modules.attributes import fingerprints, hook_count
from lockstep.modules.tensors import named_tensors
from lockstep.optim.groups import ParamGroup
from lockstep.optim.rules import LambRule, SgdRule
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.policy import Precision
from lockstep.precision.wrapper import PrecisionWrapper
from lockstep.replicas.engine import ReplicaEngine
from lockstep.replicas.local import LocalReplicas
from lockstep.tasks.classification import Classification
from lockstep.training.members import MemberFactory
from lockstep.training.preflight.vmap import try_vmap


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
