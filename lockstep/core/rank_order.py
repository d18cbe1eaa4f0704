"""Work that needs so much of a host's memory that only one of its ranks may do it at a time."""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from lockstep.core.errors import UserError
from lockstep.core.torch_private import TorchDispatchMode
from lockstep.core.world import World

Result = TypeVar("Result")


def on_rank_zero(work: Callable[[], Result]) -> Result:
    """Run `work` on rank 0, and send every rank the result. It sees a group of one, so no collective can hang."""
    world = World.current()
    if world.size == 1:
        return work()
    everyone = dist.group.WORLD
    only_zero: Any = dist.new_group([0])

    def alone() -> Result:
        dist.group.WORLD = only_zero
        try:
            return work()
        finally:
            dist.group.WORLD = everyone
            dist.destroy_process_group(only_zero)

    return world.gather(_while_others_wait(alone, world.rank == 0, world))[0]


def one_rank_at_a_time(work: Callable[[], Result]) -> Result:
    """Call `work` on one rank of each host at a time, and on rank 0 last. If it needs a collective, on all at once."""
    world = World.current()
    hosts = world.gather(socket.gethostname())
    turns = max(map(hosts.count, hosts))
    if turns == 1:
        return work()
    own_turn = turns - 1 - hosts[: world.rank].count(hosts[world.rank])
    try:
        results = [_while_others_wait(partial(_silently, work), turn == own_turn, world) for turn in range(turns)]
    except _NeedsOtherRanks:
        return work()
    return results[own_turn]


def _while_others_wait(work: Callable[[], Any], is_chosen: bool, world: World) -> Any:
    """Run `work` on the chosen ranks. A `UserError` on any of them is raised on all ranks."""
    result = None
    failure = None
    try:
        result = work() if is_chosen else None
    except (UserError, _NeedsOtherRanks) as error:
        failure = error
    if first := next(filter(None, world.gather(failure)), None):
        raise failure or first
    return result


class _NeedsOtherRanks(BaseException):
    """The work has called a collective. It is no `Exception`, so that the user's code cannot swallow it."""


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise _NeedsOtherRanks
        return func(*args, **kwargs or {})


def _silently(work: Callable[[], Result]) -> Result:
    with _NoCollectives():
        return work()
