"""The keys that `diff` and `record` share. They are read without Hydra, whose start would be much of a small diff."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError, nearest
from lockstep.core.files import PARTIAL
from lockstep.experiments.config.composition import new_folder

# How each key's text is read, whether the value is in range, and what it must be.
_KEYS: dict[str, tuple[Callable[[str], Any], Callable[[Any], bool], str]] = {
    "steps": (int, lambda steps: steps >= 1, "a whole number of at least 1"),
    "megabytes": (float, lambda size: 0 < size < math.inf, "a positive number"),
    "dropout": (lambda text: {"true": True, "false": False}[text.lower()], lambda _: True, "true or false"),
    "output_dir": (str, bool, "a folder"),
}


def is_option(word: str) -> bool:
    """A command may start with a variable, as in "SEED=1 python train.py", and then has a space in it."""
    return word.startswith(("-", "output_dir=")) or bool(re.fullmatch(r"[a-z_]+=\S*", word))


def read_options(usage: str | None, words: Sequence[str]) -> dict[str, Any]:
    if {"-h", "--help"} & set(words):
        print(usage)
        raise SystemExit(0)
    given = {}
    for key, _, text in (word.partition("=") for word in words):
        if key.startswith("-"):
            raise UserError(f"This command has no option {key}. A script's own options go with its command.")
        if key not in _KEYS:
            raise UserError(f"There is no key {key}. Nearest: {nearest(key, _KEYS)}")
        read, is_in_range, wanted = _KEYS[key]
        try:
            given[key] = read(text)
        except (ValueError, KeyError):
            given[key] = None
        if given[key] is None or not is_in_range(given[key]):
            raise UserError(f"{key} must be {wanted}, not {text or 'empty'}.")
    return given


def output_folder(given: str | None, ours: Collection[str], what: str) -> Path:
    """Make the folder, which may hold only files with these names, from an earlier run of the command."""
    folder = Path(given or new_folder("outputs")).expanduser()
    if folder.is_file() or any(file.name.removesuffix(PARTIAL) not in ours for file in folder.glob("[!.]*")):
        raise UserError(f"{folder} holds something other than {what}. Choose another output_dir.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
