"""Keeping secrets out of a config. They can only stand in the arguments of a user's code, and in `launcher.setup`."""

import os
import re
from collections.abc import Collection
from functools import cache, partial
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lockstep.core.environment import REFERENCE
from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves, tree_map
from lockstep.experiments.schema import Config

SECRET_NAME = re.compile(r"(?:^|[._])(?:(token)|password|passwd|secret|(?:api|access|secret)_?key)$", re.IGNORECASE)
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
            _refuse_secrets(named_leaves({f"{group}.{key}": values[group][key]}, "."))
    return values


def _free_keys(group: str, section: object) -> Collection[str]:
    if not isinstance(section, dict):
        return ()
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
        name = SECRET_NAME.search(key)
        is_literal = name and isinstance(value, str) and value and not REFERENCE.search(value)
        if name and is_literal and (not name[1] or _ACCESS_TOKEN.fullmatch(value)):
            raise UserError(
                f"{key} looks like a secret, and would be stored with the run. Put it in an environment variable, "
                f"and write '+{key}=${{oc.env:NAME}}'."
            )
