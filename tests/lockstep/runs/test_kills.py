import json
import os
import subprocess

import pytest

from tests.support import ROOT
from tests.warm import warm_python


@pytest.mark.slow
def test_random_weeks_end_as_unbroken_runs_or_in_refusals():
    """In a process of its own, since one that has used threads or a GPU must not fork."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [warm_python(), "-m", "tests.lockstep.runs.kills", "20"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stdout.splitlines()[-1])
    assert counts.keys() >= {"ended as an unbroken run", "refusals", "weeks of a sweep", "weeks of a fused"}
