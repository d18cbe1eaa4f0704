"""How many steps lie between two evaluations and between two logged points, where the user has not said."""

import math
from typing import Literal

LONGEST_LOG_INTERVAL = 100
_VALIDATIONS = 20  # of a short run, at least, if it has as many epochs
_VALIDATIONS_IN_FEW_EPOCHS = 10
_TESTS = 4  # of a short run that has no validation split
_LOGGED_POINTS = 30
_ROUND_INTERVALS = (LONGEST_LOG_INTERVAL, 50, 20, 10, 5, 2, 1)


def steps_between_evaluations(
    given: int | Literal["auto"] | None, epoch: int, steps: int, last: int, validates: bool
) -> int:
    """`epoch` and the schedule's `steps` are lengths in steps. `last` is lower where the run is to stop early."""
    if isinstance(given, int):
        return given
    longest = math.ceil(500 / epoch) * epoch
    if given is None:
        return longest
    if not validates:  # the test scores choose nothing, so they get little time
        return min(longest, math.ceil(max(100, steps // _TESTS) / epoch) * epoch)
    # A run that stops on the way validates where the whole run would, unless that leaves it too few.
    length = steps if 4 * last >= steps else last
    if length < _VALIDATIONS_IN_FEW_EPOCHS * epoch:
        return max(1, length // _VALIDATIONS_IN_FEW_EPOCHS)
    return min(longest, max(1, length // epoch // _VALIDATIONS) * epoch)


def steps_between_logs(given: int | Literal["auto"], last: int) -> int:
    if isinstance(given, int):
        return given
    return next((interval for interval in _ROUND_INTERVALS if interval * _LOGGED_POINTS <= last), 1)
