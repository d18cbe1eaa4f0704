"""Numbers as a page writes them. One that is missing or not finite is a dash."""

import math
from collections.abc import Mapping
from typing import Any

EXACT_DB = 200.0  # stands for no error at all, which JSON could not hold
_DASH = "\N{EN DASH}"
_SHARES = ("accuracy", "calibration_error")


def number(value: Any, digits: int = 4) -> str:
    if not isinstance(value, int | float) or not math.isfinite(value):
        return _DASH
    if isinstance(value, int) or 10**digits <= abs(value) < 1e6:
        return f"{value:,.0f}"
    mantissa, _, exponent = f"{value:,.{digits}g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def percent(share: Any, decimals: int = 2) -> str:
    return f"{share:.{decimals}%}" if isinstance(share, int | float) and math.isfinite(share) else _DASH


def score(value: Any, name: str) -> str:
    """A score in the form that suits its name, such as `loss` or `test/accuracy`."""
    return percent(value) if name.endswith(_SHARES) else number(value)


def decibels(relative: float) -> float:
    return min(EXACT_DB, -20 * math.log10(relative)) if relative else EXACT_DB


def fraction(share: float) -> str:
    """Write a share that is one over a whole number, such as 1/3."""
    return f"1/{round(1 / share)}"


def coverage(facts: Mapping[str, Any]) -> str:
    """From what a summary has under `precision`."""
    of = "weight matmuls, convolutions and attention" if facts.get("attention") else "weight matmuls and convolutions"
    text = f"{facts['coverage']:.1%} of the FLOPs of {of}"
    return f"{text}; attention has {facts['attention_share']:.1%} of all FLOPs" if "attention_share" in facts else text
