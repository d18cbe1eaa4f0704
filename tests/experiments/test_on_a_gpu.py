"""`make test-gpu`: the commands on users' own scripts and DataLoaders. Each test skips without a CUDA device."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support import PLAIN_SGD, ROOT, distance, run, summary, weights

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_pages")]

DEVICE = "cuda"
SCRIPT = """
import sys, torch, torch.nn.functional as F
from torch import nn

device, *changes = sys.argv[1:]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)).to(device)
inputs, labels = torch.randn(8, 64, 32).to(device), torch.randint(16, (8, 64)).to(device)
if "quantize" in changes:
    import lockstep
    lockstep.quantize(model, changes[-1])
optimizer = torch.optim.SGD(model.parameters(), 0.5)
for x, y in zip(inputs, labels):
    with torch.autocast(device, torch.bfloat16, enabled="bf16" in changes):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    if "fault" in changes:
        model[0].weight.grad *= 1.5
    optimizer.step()
print("score", loss.item())
"""
LOADER = """
import torch, torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

def data(train):
    inputs = torch.randn(40, 6, generator=torch.Generator().manual_seed(int(train)))
    samples = TensorDataset(inputs, (inputs[:, 0] > 0).long())
    return DataLoader(samples, 8, shuffle=train, num_workers=2, pin_memory=True)

def model():
    return torch.nn.Linear(6, 2)

def objective(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # where Lockstep is not installed
    Path("script.py").write_text(SCRIPT)
    return f"{sys.executable} script.py"


def test_diff_passes_the_gpu_and_bf16_against_a_record_of_the_cpu_and_places_a_fault(command, script):
    for name, arguments in {"cpu": "cpu", "gpu": DEVICE}.items():
        status, said = command(f"record output_dir={name} -- {script} {arguments}")
        assert status == 0, said
    for name, (baseline, change, expected) in enumerate([("cpu", "", 0), ("gpu", "bf16", 0), ("gpu", "fault", 1)]):
        Path("candidate").write_text(f"#!/bin/sh\nexec {script} {DEVICE} {change}\n")
        Path("candidate").chmod(0o755)
        status, said = command(f"diff {baseline} ./candidate output_dir=diff-{name}")
        assert status == expected, said
    first = json.loads(Path("diff-2/diff.json").read_text())["first"]
    assert (first["step"], first["kind"], first["name"]) == (1, "gradient", "0.weight")


@pytest.mark.parametrize("name", ["fp8_current", "nvfp4"])
def test_a_precision_does_to_a_script_what_quantize_does(command, script, name):
    jobs = {"plain": ("", ""), "told": (f"precision={name}", ""), "edited": ("", f"quantize {name}")}
    for folder, (told, edit) in jobs.items():
        status, said = command(f"train {told} script.score=score output_dir={folder} -- {script} {DEVICE} {edit}")
        assert status == 0, said
    plain, told, edited = (summary(folder)["test"]["loss"] for folder in jobs)
    assert told == pytest.approx(edited, rel=1e-6) != plain
    assert summary("told")["precision"]["coverage"] == 1


def test_a_dataloader_with_workers_and_an_objective_train_as_on_the_cpu(monkeypatch):
    Path("loading.py").write_text(LOADER)
    monkeypatch.syspath_prepend(Path.cwd())
    parts = "model=custom model._target_=loading.model data=custom data._target_=loading.data"
    job = f"{parts} objective._target_=loading.objective {PLAIN_SGD} train.epochs=2"
    run(job, "cpu")
    run(f"{job} accelerator={DEVICE}", "gpu")
    assert distance(weights("gpu"), weights("cpu")) < 1e-5
