import shutil
import socket

import pytest

from tests.lockstep.vendors.checks import STAND_INS


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS / "workers"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name[:2] == "lo"))


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Give the workers stand-ins in which some text of one file is replaced."""

    def plant(file, old, new):
        folder = shutil.copytree(STAND_INS / "workers", tmp_path / "planted", ignore=shutil.ignore_patterns("*.pyc"))
        source = (folder / file).read_text()
        assert old in source
        (folder / file).write_text(source.replace(old, new))
        monkeypatch.setenv("PYTHONPATH", str(folder))

    return plant
