"""A run knows the code that it imported."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lockstep.experiments.running.fingerprints import RELEASED
from scripts.released_models import digests
from tests.support import MLP, ROOT, TINY_DATA, summary
from tests.warm import warm_python

pytestmark = pytest.mark.usefixtures("without_pages")
OWN = f"{TINY_DATA} accelerator=cpu model=custom model._target_=tracked.nets.net train.epochs=1"
NETS = """
from torch import nn
from tracked import parts

def net(num_classes, activation="ReLU"):
    return nn.Sequential(nn.Flatten(), parts.hidden(), getattr(nn, activation)(), nn.Linear(8, num_classes))
"""
PARTS = "from torch import nn\n\ndef hidden():\n    return nn.Sequential(nn.Linear(128, 8), nn.Identity())\n"


@pytest.fixture
def anew(command):
    """Runs a command that imports the project afresh, as a new process would."""
    Path("tracked").mkdir()
    for name, text in {"nets": NETS, "parts": PARTS, "plots": "SIZE = 1\n"}.items():
        Path(f"tracked/{name}.py").write_text(text)

    def run(arguments):
        try:
            return command(arguments)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "tracked"]:
                del sys.modules[name]

    return run


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def test_an_edit_to_an_imported_module_stops_whatever_would_use_the_run(anew):
    assert anew(f"train {OWN} output_dir=run")[0] == 0
    assert anew(f"train -m {OWN} seed=0,1 output_dir=sweep")[0] == 0
    edit("tracked/parts.py", "Identity", "Tanh")
    commands = [
        f"train {OWN} output_dir=run",
        f"train {OWN} train.epochs=2 output_dir=run",
        f"train -m {OWN} seed=2,3 output_dir=sweep",
        "evaluate run=run allow_custom=true",
        "export run=run allow_custom=true output=net.pt2",
    ]
    for arguments in commands:
        status, output = anew(arguments)
        assert (status, "tracked/parts.py has changed" in output, "allow_changed_code" in output) == (2, True, True)
    assert summary("run")["steps"] == 5
    assert anew("evaluate run=run allow_custom=true allow_changed_code=true")[0] == 0
    assert anew(f"train {OWN} train.epochs=2 output_dir=run allow_changed_code=true")[0] == 0
    assert anew(f"train {OWN} train.epochs=3 output_dir=run")[0] == 2


def test_comments_layout_and_unrelated_files_stop_nothing(anew):
    assert anew(f"train {OWN} output_dir=run")[0] == 0
    edit("tracked/parts.py", "    return", '    """A docstring."""\n\n    # A comment.\n    return  ')
    edit("tracked/plots.py", "1", "2")
    assert anew(f"train {OWN} train.epochs=2 output_dir=run")[0] == 0


def test_an_edit_that_reaches_only_the_later_jobs_of_a_sweep_stops_it(anew):
    assert anew(f"train -m {OWN} seed=0,1 output_dir=sweep")[0] == 0
    edit("tracked/parts.py", "Identity", "Tanh")
    shutil.rmtree("sweep/1")
    assert anew(f"train {OWN} seed=1 output_dir=sweep/1")[0] == 0
    status, output = anew(f"train -m {OWN} seed=1 output_dir=sweep")
    assert (status, "different versions of the module tracked.parts" in output) == (2, True), output


def test_a_variable_that_chooses_the_model_counts_as_its_code(anew, monkeypatch):
    arguments = f"train {OWN} +model.activation=${{oc.env:ACTIVATION}} output_dir=run"
    monkeypatch.setenv("ACTIVATION", "Tanh")
    assert anew(arguments)[0] == 0
    monkeypatch.setenv("ACTIVATION", "GELU")
    status, output = anew(arguments)
    assert (status, "The environment variable of model.activation has changed" in output) == (2, True)


def test_a_file_that_an_argument_names_counts_as_code(anew):
    edit("tracked/nets.py", "getattr(nn, activation)", "getattr(nn, open(activation).read())")
    arguments = f"train -m {OWN} +model.activation=choice.txt output_dir=sweep"
    Path("choice.txt").write_text("Tanh")
    assert anew(f"{arguments} seed=0")[0] == 0
    Path("choice.txt").write_text("GELU")
    status, output = anew(f"{arguments} seed=1")
    assert (status, "choice.txt has changed" in output) == (2, True), output
    Path("choice.txt").write_text("Tanh")
    assert anew(f"{arguments} seed=1")[0] == 0


@pytest.mark.parametrize(
    ("settings", "first", "then"),
    [
        ("data=spirals", "task=binary", "task=auto"),
        (f"{TINY_DATA} data.val_fraction=0.2 train.restore_best=true", "train.eval_every=1", "train.eval_every=2"),
    ],
)
def test_a_run_is_not_reused_for_settings_that_would_end_otherwise(command, settings, first, then):
    arguments = f"train {settings} train.max_steps=2 accelerator=cpu output_dir=run"
    assert command(f"{arguments} {first}")[0] == 0
    status, output = command(f"{arguments} {then}")
    assert (status, "holds a run with other settings" in output) == (2, True)


@pytest.mark.slow
def test_an_edit_under_models_stops_a_run_and_an_upgrade_does_not():
    for folder in ("lockstep", "conf", "data", "experiments", "launch", "models", "hydra_plugins", "scripts"):
        shutil.copytree(ROOT / folder, folder, symlinks=True)

    def python(arguments):
        return subprocess.run([warm_python(), "-m", *arguments.split()], capture_output=True, text=True, check=False)

    train = f"experiments.train {MLP} accelerator=cpu train.epochs=1 output_dir=run"
    assert python(train).returncode == 0
    for file in ("models/vit.py", "lockstep/training/loop.py"):
        Path(file).write_text(Path(file).read_text() + "\nUNRELATED = 1\n")
    assert python(train).returncode == 0
    edit("models/layers.py", "nn.ReLU", "nn.ELU")
    assert "models/layers.py has changed" in python(train).stderr
    assert python("scripts.released_models").returncode == 0
    assert python(train).returncode == 0


@pytest.mark.slow
def test_the_models_are_recorded_as_released():
    assert json.loads(RELEASED.read_text()) == digests(), "Before a release, run: python -m scripts.released_models"
