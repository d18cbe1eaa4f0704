"""Time to accuracy on CIFAR-10: the tuned FP8 recipe against the original one in fp32. Each runs once, to its end."""

import time

from benchmarks.timing import Ratio, summary_of
from lockstep.report.tables import print_table

_ORIGINAL, _FAST = "model=vit", "experiment=cifar_fast"


def compare(rounds: int) -> list[Ratio]:
    summary_of(f"{_FAST} accelerator=cpu train.max_steps=0")  # so that neither pays for decoding the images
    seconds, runs = {}, {}
    for recipe in (_FAST, _ORIGINAL):
        start = time.perf_counter()
        runs[recipe] = summary_of(f"{recipe} accelerator=cpu")
        seconds[recipe] = time.perf_counter() - start
    rows = [[recipe, f"{seconds[recipe]:.0f}", f"{runs[recipe]['test']['accuracy']:.2%}"] for recipe in runs]
    print_table(["CIFAR-10, with evaluation", "seconds", "test accuracy"], rows)
    return []
