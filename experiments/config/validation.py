"""Checking each key before torch is imported, and reporting a mistake with the nearest thing that works."""

import logging
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from lockstep.core.errors import UserError, nearest
from lockstep.core.trees import leaves_by_path, named_leaves
from lockstep.experiments.config.composition import GROUPS, NO_PACKAGE_LINE
from lockstep.experiments.config.conflicts import check
from lockstep.experiments.schema import Config

_PHRASES = {
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list such as [1,2]",
}
log = logging.getLogger("lockstep.config")

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*|oc\.dict\.\w+:\s*)?(\.*)([\w.-]+)\s*[}\[,]")


def validate(values: dict[str, Any]) -> Config:
    for group in ("model", "data", "optimizer", "precision", "accelerator", "launcher", "engine", "logger"):
        if not isinstance(values.get(group), dict):
            raise UserError(f"{group} is missing. Use {group}=CHOICE; --help lists the choices.")
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        by_key: dict[str, list[ErrorDetails]] = {}
        for detail in error.errors():
            by_key.setdefault(_key(detail, values), []).append(detail)
        raise UserError("\n".join(_explain(key, details, values) for key, details in by_key.items())) from None
    check(config, config.data.outline())
    return config


def unknown_keys(values: dict[str, Any]) -> list[str]:
    """List the keys that the schema does not have, except those inside lists."""
    try:
        Config.model_validate(values)
    except ValidationError as error:
        extra = [detail for detail in error.errors() if detail["type"] == "extra_forbidden"]
        return [_key(detail, values) for detail in extra if all(isinstance(part, str) for part in detail["loc"])]
    return []


def _key(detail: ErrorDetails, values: Any) -> str:
    """Turn pydantic's path to an error, which also names the branches of unions, into a config key."""
    parts = []
    is_about_a_value = detail["type"] not in ("missing", "extra_forbidden")
    for part in detail["loc"]:
        is_entry = isinstance(values, list) and isinstance(part, int) and isinstance(values[part], dict)
        if (isinstance(values, dict) and part in values) or (is_entry and is_about_a_value):
            parts.append(str(part))
            values = values[part]
    if detail["type"] == "missing":
        parts.append(str(detail["loc"][-1]))
    return ".".join(parts)


def _explain(key: str, details: list[ErrorDetails], values: dict[str, Any]) -> str:
    kind = details[0]["type"]
    given = details[0]["input"]
    in_list = any(isinstance(part, int) for part in details[0]["loc"])
    if kind == "extra_forbidden" and in_list:
        return f"An entry of {key} has the key {details[0]['loc'][-1]}, which does not exist. See docs/reference.md."
    if kind == "extra_forbidden":
        others = [name for name in named_leaves(values, ".") if name != key and not name.startswith(f"{key}.")]
        return f"There is no key {key}. Nearest: {nearest(key, others)}"
    if kind == "string_pattern_mismatch":
        form = "a size such as 16G" if key.endswith("memory") else "one word, without quotes, backslashes or #"
        return f"{key} must be {form}, not {given!r}."
    if kind == "missing":
        if in_list:
            return f"An entry of {key.rpartition('.')[0]} needs a {key.rpartition('.')[2]}."
        group = key.partition(".")[0]
        return f"{key} is missing. Give it a value or, in place of setting {group}.name, use {group}=CHOICE."
    if kind.startswith("union_tag") or (key.endswith(".name") and key != "schedule.name" and kind == "literal_error"):
        group = key.removesuffix(".name")
        return f"{group}.name is set by the choice of group. Use {group}=CHOICE; --help lists the choices."
    phrases = (_PHRASES.get(d["type"]) or re.sub(r"^\w+ should (be )?", "", d["msg"]) for d in details)
    wanted = " or ".join(dict.fromkeys(phrases)).replace("1" + "0" * 38, "1e38")
    verb = "must" if wanted.startswith("have") else "must be"
    message = f"{key} {verb} {wanted}, not {given!r}."
    if key == "verdict.margin":
        return f"{message} It is a share of the loss: for 1%, give 0.01."
    choices = [c for d in details if d["type"] == "literal_error" for c in re.findall(r"'(.*?)'", d["ctx"]["expected"])]
    return f"{message} Nearest: {key}={nearest(given, choices)}" if choices and isinstance(given, str) else message


def helper_keys(values: dict[str, Any], raw: dict[str, Any], overrides: Iterable[str]) -> list[str]:
    """Find the unknown keys that are the user's helpers, and no typing errors. `raw` is the unresolved config.

    A helper is one such as a `base_lr` that others interpolate, which has done its work once a config is resolved.
    A key at the top of a YAML file may have lost its only reference to an override. Text there may be a note.
    """
    referred = _references(raw)
    given = {re.split(r"[.=/@]", line.lstrip("+~"))[0] for line in overrides}
    unknown = unknown_keys(values)
    known = [*GROUPS, *(key for key in values if key not in unknown)]
    helpers = []
    for key in unknown:
        if any(f"{name}.".startswith(f"{key}.") for name in referred):
            helpers.append(key)
        elif key == "experiment":
            raise UserError(NO_PACKAGE_LINE)
        elif "." not in key and key not in given and not get_close_matches(key, known, cutoff=0.75):
            if not _is_used_in_a_file(key, raw):
                others = [name for name in named_leaves(values, ".") if name.partition(".")[0] not in unknown]
                problem = f"{key} has no effect, since no other key refers to it. Nearest: {nearest(key, others)}"
                if not isinstance(values[key], str):
                    raise UserError(f"{problem}\nMove it there, or delete it.")
                log.warning(problem)
            helpers.append(key)
    return helpers


def _is_used_in_a_file(key: str, raw: dict[str, Any]) -> bool:
    folders = (Path(source["path"]) for source in raw["hydra"]["runtime"]["config_sources"] if source["path"])
    files = (file for folder in folders for file in folder.rglob("*.yaml"))
    texts = (file.read_text(encoding="utf-8", errors="replace") for file in files)
    return any(name.partition(".")[0] == key for text in texts for _, name in _REFERENCE.findall(text))


def _references(raw: dict[str, Any]) -> set[str]:
    found = set()
    for path, text in leaves_by_path(raw).items():
        for dots, name in _REFERENCE.findall(text) if isinstance(text, str) else ():
            found.add(".".join([*map(str, path[: -len(dots)] if dots else ()), name]))
    return found


def without(keys: Iterable[str], values: dict[str, Any]) -> dict[str, Any]:
    for key in keys:
        first, _, rest = key.partition(".")
        if key in values:
            values = {name: value for name, value in values.items() if name != key}
        elif isinstance(values.get(first), dict):
            values = values | {first: without([rest], values[first])}
    return values
