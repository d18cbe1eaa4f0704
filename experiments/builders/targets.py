"""A user's own class or function, named by `_target_`."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError, nearest
from lockstep.experiments.schema.base import Target
from lockstep.modules.spec import COPIES, locate


def import_target(group: str, section: Target, key: str | None = None) -> Callable[..., Any]:
    """Import the class or function that a section names. `group` is the section's name, for messages."""
    target = section.target or ""
    key = key or f"{group}._target_"
    file = section.file
    module_name, _, name = target.rpartition(".")
    if not module_name and not file:
        raise UserError(f"{key}={target} names no module. Write module.{target}, or add {group}.file=PATH.")
    if file and not (Path(COPIES.get(file, file)).is_file() and file.endswith(".py")):
        raise UserError(f"{group}.file={file} is not a Python file. Give the path of a .py file.")
    try:
        module = locate(module_name, file)
    except ImportError as error:
        raise UserError(
            f"Cannot import {key}={target}: {error}. Run from its folder, or add {group}.file=PATH."
        ) from error
    if not callable(getattr(module, name, None)):
        raise UserError(
            f"{module.__file__} has no class or function {name}. Nearest: {nearest(name, vars(module))}. "
            f"If you meant another file, add {group}.file=PATH."
        )
    return getattr(module, name)


def arguments_for(
    group: str,
    function: Callable[..., Any],
    section: Target,
    offered: dict[str, Any] | None = None,
    positional: int = 0,
) -> dict[str, Any]:
    """Collect a call's keyword arguments: the section's further keys, and what is `offered` if it names that."""
    signature = inspect.signature(function)
    arguments = {name: value for name, value in (offered or {}).items() if name in signature.parameters}
    arguments |= section.arguments
    try:
        signature.bind(*[None] * positional, **arguments)
    except TypeError as error:
        raise UserError(
            f"{group}._target_ takes {signature}: {error}. Pass arguments as +{group}.KEY=VALUE."
        ) from error
    return arguments


def bound(
    group: str,
    target: Callable[..., Any],
    section: Target,
    offered: dict[str, Any] | None = None,
    convert: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Any:
    """A function of two arguments with the section's further ones bound, or a class's instance that is made of them."""
    if not inspect.isclass(target):
        return partial(target, **convert(arguments_for(group, target, section, positional=2)))
    arguments = convert(arguments_for(group, target, section, offered))
    try:
        return target(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{section.target} refuses its arguments: {error}") from error
