"""Which engine executes the steps: the plain one wherever it can, and the functional ones for what needs them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from lockstep.core.batch import Inputs
from lockstep.core.world import ALONE, World
from lockstep.engines.compiling import compile_full_batches, should_replay
from lockstep.engines.data_parallel import DataParallel
from lockstep.engines.engine import Engine
from lockstep.engines.functional import FunctionalModel, InitialState, hyperparameters_of
from lockstep.engines.members import InTurnEngine, own_members
from lockstep.engines.memory import Footprint, block_size
from lockstep.engines.plain import ModelEngine, PlainEngine
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.stack.engine import StackedEngine
from lockstep.engines.stack.kernels.mode import FEWEST_BYTES
from lockstep.engines.stack.narrow import is_narrow
from lockstep.engines.stack.vmapping import CannotVmap
from lockstep.modules.attributes import fingerprints
from lockstep.modules.tensors import named_tensors
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.network import Network
from lockstep.precision.policy import Precision
from lockstep.replicas.engine import ReplicaEngine
from lockstep.replicas.local import LocalReplicas
from lockstep.tasks.classification import Classification
from lockstep.training.members import MemberFactory
from lockstep.training.preflight.vmap import try_vmap
from lockstep.training.sharding import sharded_engine


@dataclass(frozen=True)
class Execution:
    engine: Engine
    network: Network  # the first member's, to describe
    compiled: bool
    functional: FunctionalModel | None = None  # of a functional engine
    in_turn: str | None = None  # why the members or replicas take turns, if they do
    schedulers: dict[int, Any] = field(default_factory=dict)  # the user's, of this rank's members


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
    each batch. Those of `member_world` divide the members, and the engine is then of this rank's. `in_turn` is a
    reason not to try vmap.
    """
    setup = members.setup
    if setup.size == 1 and not setup.layout:
        compile = compiles(members.precision, 1)
        return _sharded(members, compile, world) if setup.shard else _one_model(members, 0, compile, world)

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
        return stacked
    compile = compiles(members.precision, 1)
    if setup.layout:
        return _replicas(members, compile, world, reason)
    each = [_one_model(members, member, compile, world) for member in own]
    schedulers = {member: scheduler for one in each for member, scheduler in one.schedulers.items()}
    return Execution(InTurnEngine([one.engine for one in each]), each[0].network, compile, None, reason, schedulers)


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
    setup = members.setup
    seeds = _seeds(members, member, world)
    by_rule = bool(members.precision.level or setup.functional)
    if by_rule:
        functional = members.functional(members.groups(range(member, member + 1)), member)
        start = members.start(functional, member)
        functional.bind(start.state)
    else:
        model = members.models.create(member).to(setup.device)
        optimizer = members.optimizer(member, model)
        functional = FunctionalModel(
            members.network(model), members.settings, None, bool(members.limits(member).clip_norm)
        )
    network = functional.network
    # DDP takes one gradient for each weight in a pass. The choice moves the messages, and changes no result.
    overlap = not (by_rule or members.info.accumulates_twice)
    parallel = DataParallel(network, world, overlap) if world.size > 1 else None
    if compile:
        compile_full_batches(network, members.settings.micro_batch)
    if by_rule:
        engine = ModelEngine(functional, start, seeds, parallel, compile)
    else:
        numbers = hyperparameters_of(optimizer, members.limits(member), by_rule=False)
        start = InitialState(functional.start(named_tensors(model), seeds.seed), numbers, optimizer)
        engine = PlainEngine(functional, start, seeds, parallel)
    return Execution(engine, network, compile, functional, schedulers=_scheduler_of(member, start.optimizer))


def _scheduler_of(member: int, optimizer: ScheduledOptimizer | None) -> dict[int, Any]:
    return {member: optimizer.scheduler} if optimizer and optimizer.scheduler else {}


def _sharded(members: MemberFactory, compile: bool, world: World) -> Execution:
    engine, functional, member = sharded_engine(members, _seeds(members, 0, world), compile)
    return Execution(engine, functional.network, compile, functional, schedulers=_scheduler_of(0, member.optimizer))


def _stacked(
    members: MemberFactory, own: range, footprint: Footprint, compiled_size: int | None, noisy: bool, world: World
) -> Execution:
    setup = members.setup
    groups = members.groups(range(0, setup.size, len(setup.members)))
    first = members.prepared(0)
    like = fingerprints(first)
    functional = members.functional_of(first, groups)
    narrow = bool(compiled_size and groups) and is_narrow(members.info.largest_linear, members.precision, setup.device)
    start = partial(members.start, functional, like=like)
    block = block_size(footprint, setup.device, len(own), in_cache=narrow)
    seeds = [_seeds(members, member, world) for member in own]
    replays = compiled_size is None and should_replay(setup.compile, setup.device, members.settings.last_step)
    engine = StackedEngine(functional, lambda row: start(own[row]), seeds, block, noisy, compiled_size, narrow, replays)
    return Execution(engine, functional.network, compiled_size is not None, functional)


def _replicas(members: MemberFactory, compile: bool, world: World, in_turn: str | None = None) -> Execution:
    assert members.setup.layout
    replicas = LocalReplicas(members.setup.layout, world)
    functional = members.functional(members.groups(range(1)))
    own = [members.functional(functional.groups, 0, r) for r in range(replicas.own.start, replicas.own.stop) if in_turn]
    for each in own if compile else ():
        compile_full_batches(each.network, members.settings.micro_batch)
    start = partial(members.start, functional, 0)
    engine = ReplicaEngine(functional, start, _seeds(members, 0, world), replicas, compile and not in_turn, own)
    return Execution(engine, functional.network, compile, functional, in_turn)
