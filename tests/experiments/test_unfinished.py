"""Using a run that has not finished. The oracle is the same run, ended at that step."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lockstep.experiments.using.predictor import Predictor
from lockstep.experiments.using.stored import StoredRun
from lockstep.training.recorder import Recorder
from tests.support import MLP, TINY_DATA, custom, run, same_bits
from tests.test_stored_formats import restore

pytestmark = pytest.mark.usefixtures("without_pages")

CODE = f"{TINY_DATA} model=custom model._target_=tests.experiments.users_code"
LAYOUT = "experiment=ipu_replication model.columns=8 data.inputs=[{kind:feature,shape:[4]}] train.epochs=9"


def kill_after(step, overrides, monkeypatch):
    """Leaves `ended`, a run to that step, and `run`, as a kill just after its checkpoint leaves a longer one."""

    def save_and_copy(recorder, *arguments):
        save(recorder, *arguments)
        shutil.copytree("ended", "run")

    save = Recorder.save
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "save", save_and_copy)
        ended = run(f"{overrides} train.max_steps={step}", "ended")
    assert not Path("run/model.safetensors").exists()
    return ended


def scores(command, arguments=""):
    status, said = command(f"evaluate run=run output=scores.json accelerator=cpu allow_custom=true {arguments}")
    assert status == 0, said
    return json.loads(Path("scores.json").read_text()), said


@pytest.mark.parametrize(
    "overrides",
    [
        f"{MLP} model.batch_norm=true train.ema=0.5",
        f"{MLP} precision=fp8 precision.level=O3 optimizer=adam ensemble.size=2",
        f"{MLP} optimizer=custom optimizer._target_=schedulefree.AdamWScheduleFree",
        f"{MLP} layout.replicas=2 model.batch_norm=true",
        custom("Awkward"),
        f"{CODE}.Annealing",
        f"{CODE}.TracksItsInput",
        LAYOUT,
        "optimizer.lr=1e6",  # some members diverge
    ],
    ids=["average", "level", "schedule-free", "replicas", "tied", "attributes", "buffers", "shards", "diverged"],
)
def test_it_scores_as_if_it_had_ended_at_its_checkpoint(command, monkeypatch, overrides):
    ended = kill_after(7, overrides, monkeypatch)
    found, said = scores(command)
    assert (found["steps"], found["test"]) == (7, ended["test"])
    assert "from its checkpoint of step 7" in said


def test_it_predicts_exports_and_has_its_best_weights(command, monkeypatch):
    ended = kill_after(13, f"{MLP} data.val_fraction=0.2 train.eval_every=1", monkeypatch)
    assert ended["best"]["step"] < 13
    assert scores(command, "weights=best")[0]["test"]["loss"] == ended["best"]["test"]["loss"]
    np.save("new.npy", np.random.default_rng(0).uniform(0, 255, (3, 2, 8, 8)).astype(np.float32))
    for folder in ("run", "ended"):
        assert command(f"predict run={folder} input=new.npy output={folder}.csv")[0] == 0
    assert Path("run.csv").read_text() == Path("ended.csv").read_text()
    assert command("export run=run output=model.pt2")[0] == 0
    exported = torch.export.load("model.pt2").module()(torch.from_numpy(np.load("new.npy")))
    expected = np.loadtxt("ended.csv", delimiter=",", skiprows=1, usecols=range(2, 6))
    assert exported.detach().numpy() == pytest.approx(expected, abs=1e-6)


def test_a_newer_checkpoint_wins_over_the_weights_of_an_earlier_end(command, monkeypatch):
    run(f"{MLP} train.max_steps=3", "earlier")
    ended = kill_after(7, MLP, monkeypatch)
    shutil.copy("earlier/model.safetensors", "run")
    assert scores(command)[0]["test"] == ended["test"]
    shutil.rmtree("run/checkpoints")
    found, said = scores(command)
    assert (found["steps"], "from an earlier end" in said) == (3, True)
    Path("run/model.safetensors").unlink()
    status, said = command("evaluate run=run")
    assert (status, "after its first checkpoint" in said) == (2, True)


@pytest.mark.parametrize("name", ["one-model", "ensemble", "unused-layer-at-a-level", "custom-optimizer"])
def test_a_checkpoint_of_format_1_gives_the_weights_that_its_run_saved(name, monkeypatch):
    def model():
        return Predictor(StoredRun.open({"run": "run", "allow_custom": True})).state_dict()

    restore(f"format-1/{name}")
    monkeypatch.syspath_prepend(Path.cwd())
    saved = model()
    Path("run/model.safetensors").unlink()
    assert same_bits(model(), saved)
