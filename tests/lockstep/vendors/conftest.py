import sys

import pytest

from tests.lockstep.vendors.checks import STAND_INS
from tests.warm import warm_python

PACKAGES = ("transformer_engine", "apex", "torch_npu")


@pytest.fixture
def install(monkeypatch):
    """Put a folder of stand-ins in place of whatever is installed, for one test."""

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] in PACKAGES]

    real = {name: sys.modules.pop(name) for name in loaded()}
    yield lambda folder: monkeypatch.syspath_prepend(STAND_INS / folder)
    for name in loaded():
        del sys.modules[name]
    sys.modules.update(real)


@pytest.fixture
def python(request):
    """The override that names the workers' interpreter."""
    return f"accelerator.python={request.config.getoption('worker_python') or warm_python()}"
