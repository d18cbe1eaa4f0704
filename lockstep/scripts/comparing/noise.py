"""How much of a difference rounding explains.

That depends on the model: where a ReLU or a router flips, a gradient moves by far more than one rounding. So it is
measured, as TTrace (arXiv 2506.09280) does: one side runs again with a rounding error in every weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.scripts.record import Record

_MARGIN = 2.5  # over the largest change that the perturbation made in any step


@dataclass(frozen=True)
class Noise:
    side: int = 0  # which was run again
    reruns: Sequence[Record] = ()

    def allowance(self, change: Callable[[Record, int], float], steps: range) -> float:
        """`change(rerun, step)` is how far something moved from where the side itself has it."""
        changes = (change(rerun, step) for rerun in self.reruns for step in steps if step <= rerun.steps)
        return _MARGIN * max((found for found in changes if found < float("inf")), default=0.0)
