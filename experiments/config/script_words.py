"""The words after `--`: how they become the key `script.command`, and how a job fills in their placeholders."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from lockstep.core.errors import UserError

_PLACEHOLDER = re.compile(r"\{\{([A-Za-z_]\w*)\}\}|(?<!\$)\{([A-Za-z_]\w*)\}")  # the first is a literal {name}
_OF_THE_TRAINER = {
    *("experiment", "model", "data", "optimizer", "schedule", "loss", "objective", "custom_metric", "train"),
    *("ensemble", "layout", "accelerator", "engine", "logger", "metric", "task", "normalize_images"),
}


def with_command_as_a_key(arguments: Sequence[str], allowed: Sequence[str] = ()) -> list[str]:
    """Of the trainer's keys, which a script would ignore, only the `allowed` ones may stand beside a command."""
    ours = list(arguments)
    if "--" in ours:
        ours, words = ours[: ours.index("--")], ours[ours.index("--") + 1 :]
        if not words:
            raise UserError("Nothing follows --. Give the command there as you type it, as in -- python train.py.")
        # Hydra takes its overrides in one run, and would resolve a ${...} that is not escaped.
        last = max((at for at, word in enumerate(ours) if re.match(r"[^-].*=", word)), default=len(ours) - 1)
        text = re.sub(r"(\\*)\$\{", r"\1\1\\${", shlex.join(words))
        ours.insert(last + 1, f"script.command={QuotedString(text, Quote.double).with_quotes()}")
    keys = [word.lstrip("+~").partition("=")[0] for word in ours]
    unused = [key for key in keys if key.partition(".")[0] in _OF_THE_TRAINER and key not in allowed]
    if unused and "script.command" in keys:
        name = unused[0].rpartition(".")[2]
        raise UserError(
            f"{unused[0]} is a setting of Lockstep's own trainer, and would do nothing to your script. "
            f"To pass it a value, write +script.{name}=VALUE, and put {{{name}}} in the command."
        )
    return ours


def words_of(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise UserError(f"script.command cannot be split into words: {error}. Give the command after --.") from None


def placeholders(command: str) -> set[str]:
    return {found[2] for word in words_of(command) for found in _PLACEHOLDER.finditer(word) if found[2]}


def filled(command: str, values: Mapping[str, Any]) -> list[str]:
    """A word that is only a placeholder becomes several words for a list, and none for empty text."""
    words: list[str] = []
    for word in words_of(command):
        if (whole := _PLACEHOLDER.fullmatch(word)) and whole[2]:
            value = values[whole[2]]
            words += map(str, value) if isinstance(value, list) else filter(None, [str(value)])
        else:
            words.append(_PLACEHOLDER.sub(lambda of: str(values[of[2]]) if of[2] else f"{{{of[1]}}}", word))
    return words
