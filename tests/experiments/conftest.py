import signal
import sys

import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

from experiments import cli


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `lockstep ...` in this process, which has torch imported already. Gives the exit status and the output."""

    def run(arguments):
        GlobalHydra.instance().clear()
        monkeypatch.setattr(sys, "argv", ["lockstep", *arguments.split()])
        monkeypatch.setattr(sys, "path", list(sys.path))
        handler, status = signal.getsignal(signal.SIGTERM), 0
        try:
            cli.main()
        except SystemExit as ending:
            status = ending.code
        finally:
            signal.signal(signal.SIGTERM, handler)
            HydraConfig.instance().cfg = None
        return status, "".join(capsys.readouterr())

    return run
