"""Time to accuracy on CIFAR-10: the tuned FP8 recipe against the original one in fp32. Each runs once, to its end."""

import time

from benchmarks.timing import Ratio, summary_of
from lockstep.report.tables import print_table

_ORIGINAL, _FAST = "model=vit", "experiment=cifar_fast"


def compare(rounds: int) -> list[Ratio]:
    summary_of(f"{_FAST} accelerator=cpu train.max_steps=0")  # so that neither pays for decoding the images
    seconds, accuracy = {}, {}
    for recipe in (_FAST, _ORIGINAL):
        start = time.perf_counter()
        accuracy[recipe] = summary_of(f"{recipe} accelerator=cpu")["test"]["accuracy"]
        seconds[recipe] = time.perf_counter() - start
    rows = [[recipe, f"{seconds[recipe]:.0f}", f"{accuracy[recipe]:.2%}"] for recipe in seconds]
    print_table(["CIFAR-10, with evaluation", "seconds", "test accuracy"], rows)
    # The whole of the fast run counts, though it passes the other's accuracy well before its end.
    faster = seconds[_ORIGINAL] / seconds[_FAST] if accuracy[_FAST] >= accuracy[_ORIGINAL] + 0.1 else 0.0
    return [Ratio("cifar_fast, to 10 points more", "the original recipe in fp32", [faster], target=4)]
