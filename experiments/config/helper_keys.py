"""Keys of the user's own, such as a `base_lr` that others interpolate. They do their work as a config is resolved."""

import logging
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError, nearest
from lockstep.core.trees import leaves_by_path, named_leaves
from lockstep.experiments.config.composition import GROUPS, NO_PACKAGE_LINE
from lockstep.experiments.config.validation import unknown_keys

log = logging.getLogger("lockstep.config")

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*|oc\.dict\.\w+:\s*)?(\.*)([\w.-]+)\s*[}\[,]")


def helper_keys(values: dict[str, Any], raw: dict[str, Any], overrides: Iterable[str]) -> list[str]:
    """Find the unknown keys that are the user's helpers, and no typing errors. `raw` is the unresolved config.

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
