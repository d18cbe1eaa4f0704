"""Python imports this at start-up in every process of an attached command, because its folder leads PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)


def _attach() -> None:
    folder = os.path.join(os.path.dirname(_HERE), "inside")
    spec = importlib.util.spec_from_file_location("_lockstep_inside", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader  # noqa: PT018
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    importlib.import_module(".boot", spec.name).boot()


def _run_the_hidden_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
if "LOCKSTEP_ATTACH" in os.environ and sys.version_info >= (3, 10):  # an older Python is some tool's, without torch
    _attach()
_run_the_hidden_sitecustomize()
