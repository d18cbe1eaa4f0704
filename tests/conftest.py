import gc
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

from lockstep.experiments import cli
from lockstep.experiments.running import fingerprints
from tests.quick_hydra import quick_hydra
from tests.warm import warm_python


@pytest.fixture(autouse=True, scope="session")
def less_bookkeeping():
    """A run would otherwise take the hundreds of test modules for the user's code, and record each."""
    with quick_hydra(), mock.patch.object(fingerprints, "_OURS", (*fingerprints._OURS, "tests")):
        yield


@pytest.fixture(autouse=True, scope="session")
def no_compiler_trace():
    """Once pytest has given this logger a handler, the compiler writes out every graph."""
    trace = logging.getLogger("torch.__trace")
    trace.handlers.clear()
    with mock.patch.object(trace, "addHandler"):
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's data sets or another test's modules, or writes into the checkout."""
    monkeypatch.setenv("LOCKSTEP_DATA", str(tmp_path / "data-root"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # which trainers set, and others take for a launcher's
        os.environ.pop(name, None)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `lockstep ...` in this process, which has torch imported already. Gives the exit status and the output."""

    def run(arguments):
        GlobalHydra.instance().clear()
        monkeypatch.setattr(sys, "argv", ["lockstep", *arguments.split()])
        monkeypatch.setattr(sys, "path", list(sys.path))
        handler, status = signal.getsignal(signal.SIGTERM), 0
        try:
            cli.main()
        except SystemExit as ending:
            status = ending.code
        finally:
            signal.signal(signal.SIGTERM, handler)
            HydraConfig.instance().cfg = None
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def without_pages(request, monkeypatch):
    """They take longer to draw than small jobs take to train. test_pages.py looks at them."""
    if not request.node.get_closest_marker("pages"):
        monkeypatch.setattr("lockstep.report.pages._write", lambda *_: None)
        for length in ("_CHARACTERS", "_TOKENS"):  # of the text that a language model writes for its page
            monkeypatch.setattr(f"lockstep.experiments.builders.reviews.{length}", 16)


@pytest.fixture(scope="module")
def daemons():
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("needs SLURM: apt-get install slurmctld slurmd slurm-client munge")
    script = Path(__file__).parents[1] / "scripts/slurm-cluster"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        subprocess.run([script, "start", folder], check=True)
        yield f"{folder}/slurm.conf"
        subprocess.run([script, "stop", folder], check=True)


@pytest.fixture
def warm(monkeypatch):
    """The Pythons that this process starts are warm."""
    monkeypatch.setattr(sys, "executable", warm_python())


@pytest.fixture
def cluster(daemons, warm, monkeypatch):
    """A real SLURM of two nodes."""
    monkeypatch.setenv("SLURM_CONF", daemons)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    vendors = ["te", "apex", "msamp", "npu", "ipu", "mps"]
    parser.addoption("--vendor", choices=vendors, help="whose hardware and software this machine has")
    parser.addoption("--worker-python", help="the interpreter of PopTorch or MS-AMP")


def pytest_configure():
    gc.set_threshold(20_000)  # at Python's 700, a sixth of the suite's time goes into walking torch's objects


def pytest_collection_finish():
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if (vendor := item.get_closest_marker("vendor")) and (name := vendor.args[0]) != config.getoption("vendor"):
            item.add_marker(pytest.mark.skip(reason=f"needs the vendor's hardware: make test-vendor VENDOR={name}"))
