"""Whether a page's `text` block is an excerpt of what a command printed."""

import math
import re
from decimal import Decimal

_NUMBER = r"(?<![\w.])[-+]?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?(?:e[-+]?\d+)?%?(?!\w)"
_FREE = {
    r"(?<![\w.>])(?:~?/[\w.@-]+){2,}/?": "<path>",
    r"\d{4}-\d\d-\d\d[\w/-]*": "<date>",
    r"[\d.,]+ ?(?:\w+/s|ms|s|seconds?|minutes?|[kKMG]i?B)\b": "<measure>",
    r"[─━]+": "─",
    r"\s+": " ",
}


def first_missing_line(shown, printed, tolerance=None, close=False):
    """None if `shown` is an excerpt of `printed`, and otherwise the line of it at which every attempt has failed."""
    actual = _lines(printed)
    starts = range(len(actual))
    for line in _lines(shown):
        if line == "...":
            starts = range(min(starts, default=0), len(actual))
            continue
        starts = [at + 1 for at in starts if at < len(actual) and _agrees(line, actual[at], tolerance, close)]
        if not starts:
            return line
    return None


def _lines(text):
    lines = text.splitlines()
    for pattern, replacement in _FREE.items():
        lines = [re.sub(pattern, replacement, line).strip() for line in lines]
    return [line for line in lines if line]


def _agrees(shown, printed, tolerance, close):
    parts = re.split(f"({_NUMBER})", shown)
    words = [".*".join(map(re.escape, part.split("..."))) for part in parts[::2]]
    if close:
        words = [re.sub(r"\b(same|worse|better)\b", r"(?:\1|undecided)", part) for part in words]
    found = re.fullmatch(f"({_NUMBER})".join(words), printed)
    return bool(found) and all(_is_close(*pair, tolerance) for pair in zip(parts[1::2], found.groups(), strict=True))


def _is_close(shown, printed, tolerance):
    if tolerance == "any" or shown == printed:
        return True
    if tolerance is None and not re.search(r"[.e%]", shown):
        return False
    expected, actual = (Decimal(text.replace(",", "").rstrip("%")) for text in (shown, printed))
    relative = float(tolerance or 0.1)
    if shown.endswith("%"):
        return abs(expected - actual) <= 20 * relative
    last_digit = 10.0 ** expected.as_tuple().exponent
    return math.isclose(expected, actual, rel_tol=relative, abs_tol=max(last_digit, 1e-4))
