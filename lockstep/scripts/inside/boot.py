"""Starts the observer in a process of the script, as soon as that has imported torch."""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import seeds
from .shifted_seeds import shift_seeds

VARIABLE = "LOCKSTEP_ATTACH"


def boot() -> None:
    order = json.loads(os.environ[VARIABLE])
    if order["seed"] is not None:
        for name in seeds.SEEDERS:
            after_import(name, lambda module: _seed(module, order))
    after_import("torch", lambda _: _start(order))


def _seed(module: ModuleType, order: dict[str, Any]) -> None:
    seeds.SEEDERS[module.__name__](module, order["seed"])
    if order["shifts_seeds"]:
        shift_seeds(module, order["seed"])


def _start(order: dict[str, Any]) -> None:
    module, _, function = order["observer"].partition(":")
    if module.startswith("lockstep.") and "lockstep" not in sys.modules:
        _import_lockstep(order["library"])
    getattr(importlib.import_module(module, __package__), function)(order["settings"])


def _import_lockstep(parent: str) -> None:
    """Import the command's own Lockstep without adding its parent to the path, where it would hide other modules."""
    spec = importlib.machinery.PathFinder.find_spec("lockstep", [parent])
    assert spec and spec.loader  # noqa: PT018
    sys.modules["lockstep"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with a module once the script has imported it, or at once if it has."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    """A finder that lets the others find its module, and acts when that has been executed."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action, self._asking = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._asking:
            return None
        self._asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:  # a loader may serve other modules too
                    sys.meta_path.remove(self)
                    self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
