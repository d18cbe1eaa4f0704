"""The command, as a user meets it."""

import os
import pty
import subprocess
from pathlib import Path

import pytest
import yaml

from lockstep.experiments import train
from lockstep.experiments.config.composition import compose
from tests.support import MLP, ROOT, cli, rows, summary, weights
from tests.warm import warm_python


def test_no_overrides_train_the_spirals_ensemble():
    result = cli("", cold=True, PYTHONIOENCODING="ascii")
    assert result.returncode == 0, result.stderr
    (folder,) = Path("outputs").iterdir()
    assert f"Run folder: {folder}" in result.stdout
    assert "\x1b" not in result.stdout
    files = {"config.yaml", "metrics.jsonl", "summary.json", "model.safetensors", "checkpoints", "train.log"}
    files |= {"data.json", "exhibits.safetensors", "own_code.json", "report.html"}
    assert {path.name for path in folder.iterdir()} - {".lock"} == files

    found = summary(folder)
    assert (found["format_version"], found["status"], found["steps"], found["world_size"]) == (3, "finished", 2000, 1)
    assert (found["test"]["count"], len(found["members"]), found["precision"]["backend"]) == (2000, 16, "torch")
    assert found["test"]["accuracy"] >= 0.965
    assert all(member["test"]["accuracy"] > 0.9 for member in found["members"])
    assert weights(folder)["head.weight"].shape == (16, 2, 32)
    assert [row["step"] for row in rows(folder)] == list(range(50, 2001, 50))
    assert yaml.safe_load((folder / "config.yaml").read_text())["model"]["name"] == "mlp"


@pytest.mark.slow
def test_the_fp8_vit_reaches_ninety_percent_on_digits():
    assert cli("model=vit data=digits precision=fp8 output_dir=run").returncode == 0
    assert summary("run")["test"]["accuracy"] >= 0.9


def test_the_entry_point_returns_its_metric():
    returned = train.main(compose(f"{MLP} output_dir=run metric=loss data.val_fraction=0.2".split()))
    assert returned == summary("run")["val"]["loss"]


@pytest.mark.parametrize(
    ("overrides", "message"), [("train.min_accuracy=1 train.max_steps=1", "below"), ("optimizer.lr=1e30", "Diverged")]
)
@pytest.mark.slow
def test_a_run_that_fails_exits_1(command, without_pages, overrides, message):
    status, said = command(f"train accelerator=cpu {MLP} {overrides}")
    assert (status, message in said, "Traceback" in said) == (1, True, False)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    reader, terminal = pty.openpty()
    command = [warm_python(), "-m", "experiments.train", *MLP.split()]
    with subprocess.Popen(command, stdout=terminal, env={**os.environ, "TERM": "xterm", "PYTHONPATH": str(ROOT)}):
        os.close(terminal)
        shown = b""
        while b"Run folder" not in shown:
            shown += os.read(reader, 4096)
    os.close(reader)
    assert "━" in shown.decode()
    assert "50/50" in shown.decode()
