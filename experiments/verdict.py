"""python -m experiments.verdict: does a change to a training leave its loss the same?"""

import sys
from itertools import takewhile

import hydra
from omegaconf import DictConfig

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.config.composition import CONF

_HYDRAS_MODES = {"-m", "--multirun", "-r", "--run", "-c", "--cfg", "-i", "--info", "-sc", "--shell-completion"}


@hydra.main(str(CONF), "verdict", version_base="1.3")
def main(_composed: DictConfig) -> None:
    """A verdict is a sweep, and our sweeper runs its jobs. Only another sweeper calls this, or --run."""
    raise UserError("A verdict chooses its own jobs. Drop hydra/sweeper and --run.")


def command() -> None:
    ours = takewhile(lambda argument: argument != "--", sys.argv)
    if not _HYDRAS_MODES & {argument.partition("=")[0] for argument in ours}:
        sys.argv.insert(1, "--multirun")
    cli.compose_and_call(main)


if __name__ == "__main__":
    cli.run(command)
