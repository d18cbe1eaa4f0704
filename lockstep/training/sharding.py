"""Building a sharded engine: a host holds the model once, it is divided, and only then it gets its moments."""

from dataclasses import replace
from functools import partial

from torch import nn

from lockstep.core.allocator import release_memory
from lockstep.core.errors import UserError
from lockstep.core.rank_order import one_rank_at_a_time
from lockstep.core.world import World
from lockstep.engines.compiling import compile_full_batches
from lockstep.engines.functional import FunctionalModel, InitialState, hyperparameters_of
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.sharded.engine import ShardedEngine
from lockstep.engines.sharded.shards import Sharding
from lockstep.modules.attributes import hook_count
from lockstep.modules.tensors import named_tensors
from lockstep.optim.groups import ParamGroup
from lockstep.optim.on_dtensors import DTensorOptimizer
from lockstep.optim.rules import LambRule, SgdRule
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.network import Network
from lockstep.training.members import MemberFactory

# The groups whose rules make the update, or None if the optimizer itself does, and the hyperparameters.
_Reading = tuple[list[ParamGroup] | None, dict[str, dict[str, float]]]


def sharded_engine(
    members: MemberFactory, seeds: StepSeeds, compile: bool
) -> tuple[ShardedEngine, FunctionalModel, InitialState]:
    models = members.models
    setup = members.setup
    sharding = setup.shard
    assert sharding
    release_memory(members.info.parameters)
    build = partial(_undivided, members, sharding)
    network, (groups, numbers) = one_rank_at_a_time(build) if sharding.divides_weights else build()
    model = network.model
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    shards = sharding(network, members.info)
    release_memory(members.info.parameters)

    optimizer: ScheduledOptimizer | None = None
    if groups is None:
        parts = model, models.job(0).optimizer, setup.scheduler
        optimizer = DTensorOptimizer(*parts, shards.starts) if sharding.has_dtensors else ScheduledOptimizer(*parts)
    functional = FunctionalModel(
        network, members.settings, groups, bool(models.job(0).clip_norm), shards.shard_group, shards.starts
    )
    device = shards.pieces[next(iter(network.shapes))].device  # the host, if DeepSpeed offloads
    tensors = named_tensors(model) | shards.pieces
    state = functional.start(tensors, seeds.seed, update_device=device)
    if compile:
        units = shards.gathering if sharding.divides_weights else None
        compile_full_batches(network, members.settings.micro_batch, units)
    member = InitialState(state, numbers, optimizer)
    return ShardedEngine(functional, shards, member, shapes, seeds, models.example), functional, member


def _undivided(members: MemberFactory, sharding: Sharding) -> tuple[Network, _Reading]:
    """Every rank runs the real constructor, for all that it makes beside the weights.

    If those are to be divided, only rank 0 keeps their values. It hands them out as the library cuts them.
    """
    model = members.models.create(0).to(members.setup.whole_model_device)
    reading = _read_optimizer(members, model, sharding)
    half = members.precision.half and replace(members.precision.half, casts_weights=not sharding.divides_weights)
    network = members.in_precision(replace(members.precision, half=half, stays_wide=True)).network(model)
    if sharding.divides_weights and World.current().rank:
        for weight in model.parameters():
            weight.data = weight.new_zeros(()).expand(weight.shape)
        release_memory(members.info.parameters)
    return network, reading


def _read_optimizer(members: MemberFactory, model: nn.Module, sharding: Sharding) -> _Reading:
    """Only the rules keep moments at a storage level, send LAMB's norms in one message, and skip SGD on a device."""
    hooks = hook_count(model)
    optimizer = members.optimizer(0, model)  # whose factory may freeze some of the model
    kind = type(optimizer.optimizer).__name__
    rules = [group.rule for group in optimizer.groups or ()]
    if optimizer.needs_closure or hook_count(model) != hooks:
        raise UserError(
            f"{kind} needs a closure, or hooks into the model, which FSDP2 and ZeRO cannot follow. Use engine=ddp."
        )
    if not rules and not (sharding.divides_nothing or (sharding.has_dtensors and not members.precision.level)):
        raise UserError(
            f"ZeRO-1 to ZeRO-3, and FSDP2 at a precision.level, hand out pieces of tensors, which {kind} may take for "
            "whole ones. Use engine=ddp, or engine=fsdp without a level."
        )
    on_cpu = members.setup.device.type == "cpu"
    better_by_rule = any(isinstance(rule, LambRule) or (isinstance(rule, SgdRule) and not on_cpu) for rule in rules)
    by_rule = bool(rules) and (better_by_rule or not sharding.has_dtensors or bool(members.precision.level))
    return optimizer.groups if by_rule else None, hyperparameters_of(optimizer, members.limits(0), by_rule)
