"""Several ranks as one command. The first composes, locks and writes, and the others only do as it tells them.

So they agree on the folder and on the config however late one of them starts, and a sweep is just several orders.
"""

import logging
import re
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from lockstep.core.errors import RankFailed, UserError
from lockstep.launch.dist_env import dist_env

if TYPE_CHECKING:
    from lockstep.core.world import World

Result = TypeVar("Result")

_LOST_PEER = re.compile(r"gloo.*(Connection (closed|reset) by peer|Broken pipe|(Read|Write) error)", re.IGNORECASE)
_in_step = True  # false once this rank has left an order that the others may still be in


def run_on_all_ranks(function: Callable[["World", Any], Result], argument: Any) -> Result:
    """Call `function(world, argument)` on every rank."""
    global _in_step
    from lockstep.launch.group import join

    world = join()
    world.gather((function, argument))
    _in_step = world.size == 1
    result = function(world, argument)
    _in_step = True
    return result


def in_step() -> bool:
    """Whether the ranks can take another order."""
    return _in_step


def lead_or_follow(command: Callable[[], object]) -> int:
    """Run `command` on the first rank, and serve it on the others, which learn the status that it has exited with."""
    own = dist_env()
    if own and own.rank:
        return _follow()
    status = 1
    try:
        command()
        status = 0
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(bool(ending.code))
        raise
    finally:
        if own and own.size > 1 and _in_step:
            from lockstep.launch.group import join

            join().gather(status)
    return status


def _follow() -> int:
    from lockstep.launch.group import join

    logging.getLogger("lockstep").addHandler(logging.NullHandler())
    logging.getLogger("lockstep").propagate = False
    while True:
        order: Any = join().gather(None)[0]
        if isinstance(order, int):
            return order
        function, argument = order
        function(join(), argument)


def under_any_launcher(command: Callable[[], object]) -> None:
    """For a command that the user may have started under their own torchrun, deepspeed or srun.

    Each node's launcher knows only its own ranks, so all of them exit as the first does.
    """
    sys.argv[:] = [argument for argument in sys.argv if not argument.startswith(("--local_rank=", "--local-rank="))]
    try:
        status = lead_or_follow(command)
    except UserError:
        _let_the_first_speak()
        raise
    except RuntimeError as error:
        if not _LOST_PEER.search(str(error)):
            raise
        raise RankFailed(
            "Another rank has ended, or its node is lost: see the output of the other ranks. "
            "Start all of them again with the same output_dir to resume."
        ) from error
    if status:
        _let_the_first_speak()
        print(f"Rank 0 has ended with status {status}. Its output says why.", file=sys.stderr)
        raise SystemExit(status)


def _let_the_first_speak() -> None:
    """The first rank most likely says the same, whereupon the launcher ends this one before it can repeat it."""
    if (own := dist_env()) and own.rank:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(5)
