"""What each rank runs when Lockstep has started it: the frozen order in a mailbox. It composes nothing."""

import importlib
import os
import sys
import threading
import traceback
from pathlib import Path

from filelock import FileLock

from experiments import cli
from experiments.running import crew
from experiments.running.interruption import deferred_signals
from experiments.schema import Config
from launch import slurm
from launch.mailbox import Mailbox
from launch.place import place
from launch.tools import LIFELINE
from lockstep.errors import UserError
from lockstep.runs.folder import RunFolder


def _work(mailbox: Mailbox) -> None:
    """How the job went is in its folder. A rank fails only if it could not see the job through."""
    order, rank = mailbox.order(), own.rank if (own := place()) else 0
    module, _, name = order["function"].rpartition(".")
    mailbox.arrive(rank)
    try:
        configs = [Config.model_validate(order["config"])]
        crew.lead_or_follow(lambda: getattr(importlib.import_module(module), name)(configs))
    except Exception as error:
        mistake = isinstance(error, UserError)
        mailbox.fail(rank, mistake, str(error) if mistake else traceback.format_exc())
        raise
    finally:
        mailbox.leave(rank)


def under_tool() -> None:
    mailbox = Mailbox(Path(sys.argv[1]))

    def end_with_the_command() -> None:
        FileLock(mailbox.path / LIFELINE).acquire(poll_interval=0.25)
        os._exit(cli.FAILED)

    threading.Thread(target=end_with_the_command, daemon=True).start()
    errors = os.dup(2)
    os.dup2(1, 2)  # past the tool's log, so that a model's warnings are seen
    with deferred_signals():
        try:
            _work(mailbox)
        finally:
            os.dup2(errors, 2)


def under_slurm(path: str) -> None:
    order = Mailbox(Path(path)).order()

    def command() -> None:
        with deferred_signals():  # in place of submitit's handlers, which would not wait for a checkpoint
            from lockstep.blueprint import COPIES

            COPIES.update(order["files"])
            _work(Mailbox(Path(path)))
            if (own := place()) and own.rank:
                return
            if RunFolder(Path(order["config"]["output_dir"])).summary().get("status") == "interrupted":
                slurm.requeue()
            elif order["sweep"]:
                from experiments.sweeps.tabulation import tabulate

                tabulate(Path(order["sweep"]))

    cli.run(command, Path(order["own_code"]))


if __name__ == "__main__":
    cli.run(under_tool)
