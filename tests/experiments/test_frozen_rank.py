import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.experiments.test_launchers import TORCHRUN, left_behind, wait_for
from tests.support import MLP, ROOT, start, summary
from tests.warm import fork_of, warm_python


@pytest.mark.slow
@pytest.mark.parametrize(("timeout", "words"), [(5, "no sign of life for 5 seconds"), (600, "It was frozen")])
def test_a_frozen_rank_is_named_after_the_timeout_or_at_once_on_sigterm(timeout, words):
    process = start(f"{MLP} train.epochs=100000 launcher=torchrun launcher.timeout={timeout} output_dir=run")
    try:
        wait_for(Path("run/summary.json").exists, process)
        (torchrun,) = fork_of(process).children()
        (second,) = (child for child in fork_of(torchrun).children() if child.environ().get("RANK") == "1")
        fork_of(second).suspend()
        if timeout == 600:
            os.kill(process.pid, signal.SIGTERM)
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert (process.returncode, summary("run")["status"]) == (1, "failed")
    assert "Rank 1 failed" in errors
    assert words in errors
    assert left_behind() == []


@pytest.mark.slow
def test_a_frozen_rank_is_named_under_ones_own_torchrun():
    arguments = f"-m experiments.train {MLP} train.epochs=100000 launcher.timeout=5 output_dir=run".split()
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen(
        [warm_python(), *TORCHRUN, *arguments], env=environment, stderr=subprocess.PIPE, text=True
    )
    try:
        wait_for(Path("run/.ranks/rank-1.pid").exists, process)
        psutil.Process(int(Path("run/.ranks/rank-1.pid").read_text())).suspend()
        errors = process.communicate(timeout=90)[1]
    finally:
        process.terminate()
    assert process.returncode == 1
    assert "Rank 1 failed. It gave no sign of life for 5 seconds" in errors
    assert left_behind() == []
