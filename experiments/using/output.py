"""A command replaces only a file that it wrote itself, which it recognises by the contents."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError


def check_output(file: Path, given: Mapping[str, Any], is_ours: Callable[[], bool]) -> None:
    if file.exists() and given.get("overwrite") is not True and not (file.is_file() and is_ours()):
        raise UserError(f"{file} is not a file that this command wrote. Choose another output, or add overwrite=true.")


def json_object(file: Path) -> dict[str, Any]:
    """What a JSON file holds at its top, and nothing for any other file."""
    try:
        with file.open("rb") as content:
            return dict(json.loads(content.read(2**26)).items())
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}
