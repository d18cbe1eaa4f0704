import re
import tomllib
from pathlib import Path

import pytest

from lockstep.experiments import doctor
from tests.support import ROOT


@pytest.fixture
def findings(command):
    def found(arguments=""):
        status, output = command(f"doctor {arguments}")
        assert status == 0
        return {name: rest for name, *rest in re.findall(r"^  (\S+) +(ok|missing) +(\S.*)$", output, re.MULTILINE)}

    return found


def test_everything_is_listed_and_nothing_is_written(findings):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    data_sets = {file.stem for file in (ROOT / "conf/data").iterdir()} - {
        "folder",
        "csv",
        "text",
        "custom",
        "described",
    }
    hardware = "cpu cuda mps npu ipu compiler kernel gloo nccl SLURM TransformerEngine apex MS-AMP PopTorch"
    assert set(findings()) == {*hardware.split(), *extras, *data_sets}
    assert all(package in "".join(extras[extra]) for extra, (_, of) in doctor.EXTRAS.items() for package in of)
    assert list(Path().iterdir()) == []


def test_what_is_missing_comes_with_its_remedy(findings, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setitem(doctor.EXTRAS, "onnx", ("export", ["pytest", "no-such-package"]))
    Path("elsewhere/cifar10/train").mkdir(parents=True)
    found = findings("data.root=elsewhere")
    assert found["onnx"] == ["missing", "for export: pip install 'lockstep-lab[onnx]'"]
    assert found["cifar10"] == ["ok", str(Path("elsewhere/cifar10"))]
    for name, remedy in (("compiler", "no-such-compiler was not found"), ("cifar100", "downloads it to elsewhere")):
        assert (found[name][0], remedy in found[name][1]) == ("missing", True)
