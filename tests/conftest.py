import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's data sets, or writes into the checkout."""
    monkeypatch.setenv("LOCKSTEP_DATA", str(tmp_path / "data-root"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def pytest_addoption(parser):
    vendors = ["te", "apex", "msamp", "npu", "ipu", "mps"]
    parser.addoption("--vendor", choices=vendors, help="whose hardware and software this machine has")
    parser.addoption("--worker-python", default=sys.executable, help="the interpreter of PopTorch or MS-AMP")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if (vendor := item.get_closest_marker("vendor")) and (name := vendor.args[0]) != config.getoption("vendor"):
            item.add_marker(pytest.mark.skip(reason=f"needs the vendor's hardware: make test-vendor VENDOR={name}"))
