"""Several ranks as one command. The first composes, locks and writes, and the others only do as it tells them.

So they agree on the folder and on the config however late one of them starts, and a sweep is just several orders.
"""

import logging
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from lockstep.core.errors import UserError
from lockstep.launch.dist_env import dist_env

if TYPE_CHECKING:
    from lockstep.core.world import World

Result = TypeVar("Result")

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


def lead_or_follow(command: Callable[[], object]) -> None:
    """Run `command` on the first rank, and serve it on the others."""
    own = dist_env()
    if own and own.rank:
        _follow()
        return
    try:
        command()
    finally:
        if own and own.size > 1 and _in_step:
            from lockstep.launch.group import join

            join().gather(None)


def _follow() -> None:
    from lockstep.launch.group import join

    logging.getLogger("lockstep").addHandler(logging.NullHandler())
    logging.getLogger("lockstep").propagate = False
    while order := join().gather(None)[0]:
        order[0](join(), order[1])


def under_any_launcher(command: Callable[[], object]) -> None:
    """For a command that the user may have started under their own torchrun, deepspeed or srun."""
    sys.argv[:] = [argument for argument in sys.argv if not argument.startswith(("--local_rank=", "--local-rank="))]
    try:
        lead_or_follow(command)
    except UserError:
        if (own := dist_env()) and own.rank:
            # The first rank most likely says the same, whereupon the launcher ends this one before it can repeat it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(5)
        raise
