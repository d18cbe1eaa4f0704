"""The resident memory of four ranks that train 50M parameters, under DDP, FSDP2 and ZeRO-3."""

import json
import resource
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import TORCHRUN, Ratio, python
from lockstep.core.world import World
from lockstep.experiments.config.composition import compose, resolved
from lockstep.experiments.config.validation import validate
from lockstep.experiments.running.jobs import run_together
from lockstep.experiments.running.ranks import lead_or_follow, run_on_all_ranks
from lockstep.report.console import console
from lockstep.report.tables import print_table

_WIDTH, _DEPTH = 2048, 13
_PARAMETERS = (_DEPTH - 1) * _WIDTH**2
_RECIPE = (
    "model=mlp optimizer=adamw accelerator=cpu data=synthetic data.size=80 data.test_size=16 data.shape=[1,8,8] "
    "data.val_fraction=0.2 train.batch_size=8 train.eval_every=2 train.checkpoint_every=2"
)
_ENGINES = {"DDP": "engine=ddp", "FSDP2": "engine=fsdp", "ZeRO-3": "engine=deepspeed engine.zero_stage=3"}


def compare(_rounds: int) -> list[Ratio]:
    """One round is enough, since memory does not depend on the machine's mood."""
    found = {name: _bytes_per_parameter(engine) for name, engine in _ENGINES.items()}
    console.print("\nThe largest rank's peak resident memory above a tiny model's, in bytes a parameter")
    rows = [[name, *(f"{each:.1f}" for each in peaks)] for name, peaks in found.items()]
    print_table(["", "a run", "and its resume"], rows)
    ddp = found.pop("DDP")[:1]
    return [Ratio(f"Memory under {name}", "DDP", peaks[:1], ddp) for name, peaks in found.items()]


def _bytes_per_parameter(engine: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        python([*TORCHRUN, "--nproc-per-node=4", "-m", "benchmarks.memory", "{}", engine], folder, OMP_NUM_THREADS="1")
        tiny, *large = json.loads(Path(folder, "peaks.json").read_text())
    return [(peak - tiny) / _PARAMETERS for peak in large]


def _largest_peak(world: World, _: None) -> int:
    """By the system's own count, since each rank started."""
    unit = 1 if sys.platform == "darwin" else 1024
    return max(world.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit))


def _train(folder: str, engine: str) -> None:
    """A tiny model, the large one, and the large one resumed."""
    peaks = []
    for width, steps in ((8, 2), (_WIDTH, 3), (_WIDTH, 4)):
        own = f"model.hidden=[{','.join([str(width)] * _DEPTH)}] train.max_steps={steps} output_dir={folder}/{width}"
        run_together([validate(resolved(compose(f"{_RECIPE} {engine} {own}".split())))])
        peaks.append(run_on_all_ranks(_largest_peak, None))
    Path(folder, "peaks.json").write_text(json.dumps(peaks))


if __name__ == "__main__":
    lead_or_follow(lambda: _train(*sys.argv[1:]))
