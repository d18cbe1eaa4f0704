"""A sweep of 256 spirals models, whole process: fused, against a plain script under Hydra's default launcher."""

import subprocess
import sys
import tempfile
import time

from benchmarks.timing import Contender, race

_RATES = "0.05,0.1,0.2,0.4"
_FUSED = f"experiments.train -m launcher=fused accelerator=cpu ensemble.size=1 optimizer.lr={_RATES} seed=range(64)"


def compare(rounds: int) -> None:
    """One round, since the peer takes minutes."""
    compiled = _whole_process(f"{_FUSED} train.compile=true output_dir={{}}")
    compiled()  # warms the compile cache
    contenders = {
        "plain script": _whole_process(
            f"benchmarks.peers.spirals -m +lr={_RATES} +seed=range(64) hydra.sweep.dir={{}}"
        ),
        "fused, compiled": compiled,
        "fused, eager": _whole_process(f"{_FUSED} train.compile=false output_dir={{}}"),
    }
    ratios = [("plain script", "fused, compiled"), ("plain script", "fused, eager")]
    race("A sweep of 256 spirals models, seconds for the whole process", contenders, ratios, rounds=1)


def _whole_process(arguments: str) -> Contender:
    def measure() -> float:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", *(word.format(folder) for word in arguments.split())]
            start = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - start

    return measure
