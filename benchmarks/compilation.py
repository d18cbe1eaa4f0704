"""The first compilation of the CIFAR-10 ViT in FP8, and its steps after that, against release ad25802."""

import json
import tempfile
import time
from pathlib import Path

from benchmarks.releases import ROOT, exported
from benchmarks.timing import Contender, Ratio, python, race
from benchmarks.vit import RECIPE

_RELEASE = "ad25802"
_TRAIN = f"-m experiments.train model=vit precision=fp8 accelerator=cpu {RECIPE} train.log_every=100"
_STEPS = 100


def compare(rounds: int) -> list[Ratio]:
    with tempfile.TemporaryDirectory() as folder, exported(_RELEASE) as release:
        checkouts = {"ours": ROOT, _RELEASE: release}
        runners = {name: _Runner(checkout, Path(folder)) for name, checkout in checkouts.items()}
        first: dict[str, Contender] = {name: runner.first_compilation for name, runner in runners.items()}
        steady: dict[str, Contender] = {name: runner.step for name, runner in runners.items()}
        seconds = race("The ViT in FP8, seconds that its first compilation adds", first, rounds)
        steps = race("The ViT in FP8, milliseconds per step", steady, 3 * rounds, unit=1e3)
    return [
        Ratio.of("The first FP8 compilation of the ViT", seconds, "ours", _RELEASE, target=2),
        Ratio.of("A step of the ViT in emulated FP8", steps, "ours", _RELEASE, target=1),
    ]


class _Runner:
    """Trains with the code of one checkout, each time in a new process."""

    def __init__(self, checkout: Path, scratch: Path) -> None:
        self._checkout = checkout
        self._scratch = scratch
        self._cache = tempfile.mkdtemp(dir=scratch)

    def first_compilation(self) -> float:
        """A run of one step with an empty cache, less the same run without compiling."""
        self._cache = tempfile.mkdtemp(dir=self._scratch)
        self._train(steps=0, compile=False)  # so that neither of the two has to read Python's modules from the disk
        compiled, _ = self._train(steps=1, compile=True)
        eager, _ = self._train(steps=1, compile=False)
        return compiled - eager

    def step(self) -> float:
        _, run = self._train(_STEPS, compile=True)
        return 16 / json.loads((run / "summary.json").read_text())["samples_per_second"]

    def _train(self, steps: int, compile: bool) -> tuple[float, Path]:
        run = Path(tempfile.mkdtemp(dir=self._scratch))
        arguments = [*_TRAIN.split(), f"train.max_steps={steps}", f"train.compile={compile}", f"output_dir={run}"]
        start = time.perf_counter()
        # Inductor keeps its precompiled header in the temporary folder, wherever its cache is.
        python(arguments, self._cache, cwd=self._checkout, TORCHINDUCTOR_CACHE_DIR="{}", TMPDIR="{}")
        return time.perf_counter() - start, run
