import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.experiments.test_launchers import left_behind, wait_for
from tests.support import MLP, start, summary


@pytest.mark.slow
@pytest.mark.parametrize(("timeout", "words"), [(10, "no sign of life for 10 seconds"), (600, "It was frozen")])
def test_a_frozen_rank_is_named_after_the_timeout_or_at_once_on_sigterm(timeout, words):
    process = start(f"{MLP} train.epochs=100000 launcher=torchrun launcher.timeout={timeout} output_dir=run")
    try:
        wait_for(Path("run/summary.json").exists, process)
        (torchrun,) = psutil.Process(process.pid).children()
        (second,) = (child for child in torchrun.children() if child.environ().get("RANK") == "1")
        second.suspend()
        if timeout == 600:
            os.kill(process.pid, signal.SIGTERM)
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert (process.returncode, summary("run")["status"]) == (1, "failed")
    assert "Rank 1 failed" in errors
    assert words in errors
    assert left_behind() == []
