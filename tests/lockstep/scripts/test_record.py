import json
import shutil
import struct
import zipfile
from pathlib import Path

import pytest
import torch

from lockstep.core.errors import UserError
from lockstep.scripts.diff import diff
from lockstep.scripts.record import Options, Record

pytestmark = pytest.mark.usefixtures("forked")

FIXTURE = Path(__file__).parents[2] / "fixtures/record-1"
SCRIPT = (FIXTURE / "train.py").read_text()


def test_a_record_of_format_1_from_another_torch_is_compared(script):
    record, options = Record(FIXTURE / "golden"), Options(steps=3)
    assert record.torch.startswith("2.11")
    assert diff(record, script(SCRIPT), Path(), options)["same"]
    first = diff(script(SCRIPT, ("GELU", "ReLU")), record, Path(), options)["first"]
    assert (first["kind"], first["name"]) == ("output", "2")


def test_a_record_holds_no_pickle_sample_or_environment(command, script):
    script(SCRIPT, ("model = ", "torch.save(data.tensors[0], 'samples.pt'); print('hunter2')\nmodel = "))
    status, output = command("record output_dir=golden -- TOKEN=hunter2 python train.py --key=hunter2")
    assert status == 0
    assert f"Recorded 4 steps in golden, which takes {Record(Path('golden')).bytes / 1e6:.3g} MB" in output
    assert sorted(file.name for file in Path("golden").iterdir()) == ["record.json", "steps.zip"]
    assert json.loads(Path("golden/record.json").read_text())["format"] == 1
    with zipfile.ZipFile("golden/steps.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for name, content in members.items():
        assert json.loads(content) if name.endswith(".json") else len(content) % 4 == 0
    everything = b"".join([*members.values(), Path("golden/record.json").read_bytes()])
    assert not any(text in everything for text in (b"hunter2", b"train.py", bytes(Path.cwd())))
    # Any four bytes may turn up by chance, but not those of many values.
    assert sum(struct.pack("<f", value) in everything for value in torch.load("samples.pt").flatten().tolist()) < 3


def test_the_size_is_bounded(command, script):
    script(SCRIPT, ("16", "40_000"), ("(32,", "(64,"))  # a million weights, so 60 MB if all were kept
    status, output = command("record output_dir=golden megabytes=1 -- python train.py")
    assert status == 0
    assert "megabytes= keeps more" in output
    assert 0.5e6 < Record(Path("golden")).bytes < 1e6


def test_two_records_are_compared_without_running_anything(command):
    shutil.copytree(FIXTURE / "golden", "golden")
    assert command("diff golden golden output_dir=out")[0] == 0
    status, output = command("diff golden golden output_dir=out steps=9")
    assert status == 2
    assert "has 3 steps" in output


def test_a_record_replaces_no_other_files(command):
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    status, output = command("record output_dir=mine -- python train.py")
    assert status == 2
    assert "holds something other than a record" in output


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        ("record.json", lambda content: content.replace(b'"format": 1', b'"format": 2'), "later release"),
        ("record.json", lambda content: content[:20], "damaged"),
        ("steps.zip", lambda content: content[:-100], "damaged"),
        ("steps.zip", lambda content: content[:100] + bytes(8) + content[108:], "damaged"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(file, change, complaint):
    shutil.copytree(FIXTURE / "golden", "golden")
    Path("golden", file).write_bytes(change(Path("golden", file).read_bytes()))
    with pytest.raises(UserError, match=complaint):
        Record(Path("golden"))
