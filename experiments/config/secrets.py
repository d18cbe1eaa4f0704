"""Keeping secrets out of a config. They can only stand in the arguments of a user's code, and in `launcher.setup`.

A config holds a reference to a secret, whose value is looked up only where the user's code is called. So nothing that
stores or sends a config has to remove anything.
"""

import os
import re
from collections.abc import Collection, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lockstep.core.environment import REFERENCE
from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves, tree_map
from lockstep.experiments.config.script_words import words_of
from lockstep.experiments.schema import Config

SECRET_NAME = re.compile(
    r"(?:^|[._-]|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(token)|password|passwd|pwd|secret|authorization|(?:api|access|secret)[_-]?key)$"
)
# A password or a signature in an address, an HTTP header, and the keys of Hugging Face, GitHub, OpenAI and AWS.
_SECRET_VALUE = re.compile(
    r"://[^/\s:@]*:[^/\s@]+@|[?&][\w-]*(?i:token|key|sig|signature)=[\w%.+/-]{16}|\bBearer \S{8}"
    r"|\b(?:(?:hf|ghp|github_pat)_[A-Za-z0-9]{20}|sk-[\w-]{32}|AKIA[A-Z0-9]{16})"
)
_ACCESS_TOKEN = re.compile(r"[\w.=+/-]{16,}")  # unlike a tokenizer's, such as <|endoftext|>


def with_references(values: dict[str, Any], as_written: dict[str, Any]) -> dict[str, Any]:
    """Undo the interpolation of environment variables in the resolved `values`, wherever a secret may stand."""
    names = {name for name in re.findall(r"\$\{\s*oc\.env:\s*['\"]?(\w+)", str(as_written)) if os.environ.get(name)}
    values = dict(values)
    for group in values.keys() & Config.model_fields.keys():
        for key in _free_keys(group, values[group]):
            written = as_written[group].get(key) if isinstance(as_written[group], dict) else as_written[group]
            if names and "${" in str(written):
                values[group] = values[group] | {key: tree_map(partial(_referring, names), values[group][key])}
            if (group, key) == ("script", "command"):
                _refuse_secrets_in(words_of(values[group][key]))
            else:
                _refuse_secrets(named_leaves({f"{group}.{key}": values[group][key]}, "."))
    return values


def _free_keys(group: str, section: object) -> Collection[str]:
    if not isinstance(section, dict):
        return ()
    if group == "script":
        return section.keys() - {"score"} if isinstance(section.get("command"), str) else ()
    if not (section.get("_target_") or "library" in section):
        return section.keys() & {"setup"}
    try:
        return _adapter(group).validate_python(section).model_extra or ()
    except ValidationError:  # which the validation of the whole config explains
        return ()


@cache
def _adapter(group: str) -> TypeAdapter[Any]:
    return TypeAdapter(Config.model_fields[group].rebuild_annotation())


def _referring(names: Collection[str], value: object) -> object:
    if not isinstance(value, str):
        return value
    references = {os.environ[name]: f"${{oc.env:{name}}}" for name in names}
    longest_first = "|".join(map(re.escape, sorted(references, key=len, reverse=True)))
    return re.sub(longest_first, lambda found: references[found[0]], value)


def _refuse_secrets(arguments: dict[str, Any]) -> None:
    for key, value in arguments.items():
        if _is_secret(key, value):
            raise UserError(
                f"{key} looks like a secret, and would be stored with the run. Put it in an environment variable, "
                f"and write '+{key}=${{oc.env:NAME}}'."
            )


def _refuse_secrets_in(words: Sequence[str]) -> None:
    """A value is named by what stands before its `=`, or else by the option before it."""
    for before, word in pairwise(["", *words]):
        name, is_named, value = word.partition("=")
        if not is_named:
            name, value = before if re.fullmatch(r"-[\w.-]+", before) and not word.startswith("-") else "", word
        if _is_secret("", word) or (_is_secret(name, value) and not re.fullmatch(r"\{\w+\}", value)):
            raise UserError(
                f"Word {words.index(word) + 1} of the command looks like a secret, and would be stored with the run. "
                "Put it in an environment variable, which the script inherits, or write '${oc.env:NAME}' in its place."
            )


def _is_secret(key: str, value: Any) -> bool:
    name = SECRET_NAME.search(key)
    is_literal = type(value) in (str, int, float) and value != "" and not REFERENCE.search(str(value))
    is_named = name and is_literal and (not name[1] or _ACCESS_TOKEN.fullmatch(str(value)))
    return bool(is_named or _SECRET_VALUE.search(REFERENCE.sub("", str(value))))
