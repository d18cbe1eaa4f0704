"""Run folders that releases have written, which every later one must open whole. Never rewrite a fixture.

A format's folder has half-finished runs, the command of each in commands.json, and under ends/ the weights that the
release reached when it went on from there. The state dicts in library/ hold their own next batches and ends.

The trainings are so short that another order of their sums makes no value round the other way.
"""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lockstep import precision
from lockstep.experiments.using.predictor import Predictor
from lockstep.experiments.using.stored import StoredRun
from lockstep.migration.configs import upgrade_config
from lockstep.runs.folder import RunFolder
from tests.support import MLP, ROOT, config, distance, rows, run, summary, weights

pytestmark = pytest.mark.usefixtures("without_pages")

FIXTURES = ROOT / "tests/fixtures"
COMMANDS = {
    f"{file.parent.name}/{name}": command.replace("=models.", "=lockstep.models.")  # as the changelog asks
    for file in sorted(FIXTURES.glob("format-*/commands.json"))
    for name, command in json.loads(file.read_text()).items()
}
EVERYTHING = (
    "data=synthetic data.size=20 data.test_size=8 data.shape=[1,4,4] data.classes=3 data.val_fraction=0.2 model=mlp "
    "model.hidden=[6] model.batch_norm=true optimizer=adamw train.batch_size=8 train.epochs=4 train.ema=0.5 "
    "ensemble.size=2 precision=fp8 precision.history=4 precision.level=O3 precision.loss_scale=dynamic "
    "train.log_every=1"
)
KILLED = (
    "data=csv data.path=table.csv data.target=price data.val_fraction=0.2 model=mlp model.hidden=[4] optimizer=adamw "
    "schedule=cosine train.batch_size=8 train.epochs=3 train.ema=0.5 train.checkpoint_every=4"
)
JOBS = (
    "data=synthetic data.size=20 data.test_size=8 data.shape=[1,2,2] data.classes=3 train.batch_size=8 train.epochs=2 "
    "model=mlp model.hidden=[4] accelerator=cpu output_dir=run"
)
OWN_LOOPS = runpy.run_path(str(FIXTURES / "format-2/own_loops.py"))


def restore(name):
    """Copy a stored run or sweep to `run`, with the files that its command names. Gives its run folders."""
    shutil.copytree(FIXTURES / name, "run")
    for file in ("format-1/table.csv", "format-1/stored_parts.py", "format-2/text.txt", "format-3/loader_parts.py"):
        shutil.copy(FIXTURES / file, ".")
    return [file.parent for file in sorted(Path("run").rglob("config.yaml"))]


@pytest.mark.parametrize("name", COMMANDS)
def test_it_resumes_to_the_weights_that_its_release_reached(name, command):
    folders = restore(name)
    before = [weights(folder) for folder in folders]
    status, said = command(f"train {COMMANDS[name]} accelerator=cpu output_dir=run")
    assert (status, "Resuming after step 4" in said) == (0, True), said
    for folder, start in zip(folders, before, strict=True):
        stem = "-".join([Path(name).name, *folder.parts[1:]])
        ends = weights(folder), load_file((FIXTURES / name).parent / f"ends/{stem}.safetensors")
        ours, theirs = ({key: tensor.float() - start[key] for key, tensor in end.items()} for end in ends)
        # In eight bits, one value that rounds the other way is a thousandth of the update.
        assert distance(ours, theirs) < (1e-2 if "fp8" in COMMANDS[name] else 1e-5)


@pytest.mark.parametrize("name", [*COMMANDS, "format-1/everything"])
def test_it_scores_as_its_summary_says(name, command):
    folder = restore(name)[-1]
    status, said = command(f"evaluate run={folder} accelerator=cpu allow_custom=true output=scores.json")
    assert status == 0, said
    found, then = json.loads(Path("scores.json").read_text())["test"], summary(folder)["test"]
    assert (found.get("accuracy"), found["loss"]) == (then.get("accuracy"), pytest.approx(then["loss"], rel=1e-3))


@pytest.mark.parametrize("name", ["format-1/everything", "format-1/fused-sweep", "format-3/loader"])
@pytest.mark.pages
def test_it_gets_its_page(name, command):
    restore(name)
    assert command("report run=run")[0] == 0
    assert "<svg" in Path("run/report.html").read_text() or "<img" in Path("run/report.html").read_text()


def test_a_stored_table_model_predicts_without_the_clipping_of_a_new_one(command):
    restore("format-1/table")
    assert command(f"train {COMMANDS['format-1/table']} accelerator=cpu output_dir=new")[0] == 0
    Path("wild.csv").write_text("size,colour\n1000,red\n2000,red\n")
    for folder, answers in (("run", 2), ("new", 1)):
        assert command(f"predict run={folder} input=wild.csv output=out.csv")[0] == 0
        assert len({line.split(",")[1] for line in Path("out.csv").read_text().splitlines()[1:]}) == answers


@pytest.mark.slow
def test_the_new_jobs_of_a_stored_sweep_are_prepared_as_its_old_ones_were(command):
    restore("format-1/table")
    overrides = COMMANDS["format-1/table"].split()
    Path("sweep").mkdir()
    Path("run").rename("sweep/0")
    roster = {"format_version": 1, "overrides": overrides, "jobs": [{"point": {"seed": "0"}, "error": None}]}
    Path("sweep/sweep.json").write_text(json.dumps(roster))
    for folder, seeds in (("sweep", "0,1"), ("sweep", "0,1,2"), ("new", "0,1")):
        status, said = command(f"train -m {' '.join(overrides)} accelerator=cpu seed={seeds} output_dir={folder}")
        assert status == 0, said
    infos = [json.loads(Path(job, "data.json").read_text()) for job in ("sweep/0", "sweep/1", "sweep/2", "new/1")]
    assert infos[0] == infos[1] == infos[2] != infos[3]


def test_it_resumes_as_if_it_had_never_stopped():
    restore("format-1/everything")
    before = weights("run")
    assert run(EVERYTHING)["steps"] == run(EVERYTHING, "whole")["steps"] == 8
    assert "Resuming after step 5" in Path("run/train.log").read_text()
    assert [row["step"] for row in rows("run")] == list(range(1, 9))
    resumed, whole = ({name: t - before[name] for name, t in weights(of).items()} for of in ("run", "whole"))
    assert distance(resumed, whole) < 0.01


@pytest.mark.pages
def test_a_killed_run_of_format_2_opens_and_resumes(command):
    restore("format-2/killed")
    assert "Interrupted at step 4" in command("report run=run")[1]
    assert command("predict run=run input=table.csv output=out.csv")[0] == 0
    start = Predictor(StoredRun.open({"run": "run"})).members[0].state_dict()
    status, said = command(f"train {KILLED} accelerator=cpu output_dir=run")
    assert (status, "Resuming after step 4" in said) == (0, True), said
    ends = weights("run"), load_file(FIXTURES / "format-2/ends/killed.safetensors")
    assert distance(*({key: tensor - start[key] for key, tensor in end.items()} for end in ends)) < 1e-5
    assert [row["step"] for row in rows("run")] == list(range(1, 10))


@pytest.mark.pages
def test_an_interrupted_sweep_keeps_its_first_job_resumes_its_second_and_starts_its_third(command):
    restore("format-2/sweep")
    assert command("report run=run")[0] == 0
    status, said = command(f"train -m {JOBS} optimizer.lr=0.01,0.02,0.04")
    assert (status, "1 of 3 jobs" in said, said.count("Resuming after step 5")) == (0, True, 1), said
    for job in range(3):
        assert distance(weights(f"run/{job}"), load_file(FIXTURES / f"format-2/ends/sweep-{job}.safetensors")) < 1e-6


def assert_ends_as_it_did(fixture):
    files = Path("run/verdict.json"), FIXTURES / fixture / "ends/verdict.json"
    (ours,), (theirs,) = (json.loads(file.read_text())["candidates"] for file in files)
    assert (ours["jobs"], ours["losses"]) == (theirs["jobs"], pytest.approx(theirs["losses"], abs=1e-5))


@pytest.mark.pages
@pytest.mark.slow
def test_an_interrupted_verdict_resumes_to_the_losses_of_its_release(command):
    restore("format-2/verdict")
    assert command("report run=run")[0] == 0
    status, said = command(f"verdict {JOBS} precision=fp32,mxfp4 verdict.margin=0.2 verdict.max_seeds=3")
    assert ("3 of 6 jobs" in said, said.count("Resuming after step 5")) == (True, 1), said
    assert (status, "The untrained model would be the same too" in said) == (1, True)
    assert_ends_as_it_did("format-2")


def test_a_verdict_of_format_3_trains_on_to_the_losses_of_its_release(command):
    restore("format-3/verdict")
    status, said = command(f"verdict {JOBS} precision=fp32,mxfp4 verdict.margin=0.2 verdict.max_seeds=3")
    assert (status, said.count("Resuming after step 4")) == (1, 6), said
    assert_ends_as_it_did("format-3")


def test_a_new_job_of_a_stored_sweep_gets_the_defaults_of_its_release(command):
    restore("format-2/sweep")
    assert command(f"train -m {JOBS} optimizer.lr=0.01 precision=fp32,mxfp4")[0] == 0
    frozen = RunFolder(Path("run/3")).config()
    assert (frozen["precision"]["convolutions"], frozen["train"]["restore_best"]) == (False, False)


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_the_stored_state_of_a_quantised_model_resumes(name):
    stored = torch.load(FIXTURES / f"format-2/library/quantize-{name}.pt")
    model = OWN_LOOPS["quantized"](name, seed=0)  # which is not the seed that the release rounded with
    model.load_state_dict(stored["model"])
    precision.load_state_dict(model, stored["precision"])
    OWN_LOOPS["train"](model, stored["batches"])
    assert distance(model.state_dict(), stored["end"]) < 1e-6


@pytest.mark.parametrize("name", ["fp32", "mxfp4"])
def test_the_stored_state_of_an_ensemble_resumes(name):
    stored = torch.load(FIXTURES / f"format-2/library/ensemble-{name}.pt")
    ensemble = OWN_LOOPS["ensemble"](name)
    ensemble.load_state_dict(stored["ensemble"])
    for batch in stored["batches"]:
        ensemble.step(batch)
    for member, end in enumerate(stored["end"]):
        assert distance(ensemble.member(member).state_dict(), end) < 1e-6


def test_it_keeps_the_layers_that_it_began_with_and_a_new_run_converts_more(command):
    restore("format-1/attention")
    began = summary("run")["precision"]["layers"]
    for folder in ("run", "new"):
        assert command(f"train {COMMANDS['format-1/attention']} accelerator=cpu output_dir={folder}")[0] == 0
    resumed, new = (summary(folder)["precision"] for folder in ("run", "new"))
    assert (resumed["layers"], len(new["layers"])) == (began, len(began) + 2)
    assert resumed["coverage"] < new["coverage"] == 1


def test_a_run_that_named_our_model_does_not_resume_with_the_users_of_that_name(command):
    restore("format-1/custom-adamw")
    Path("models").mkdir()
    Path("models/mlp.py").write_text("from lockstep.models.mlp import MLP")
    overrides = COMMANDS["format-1/custom-adamw"].replace("=lockstep.models.", "=models.")
    status, said = command(f"train {overrides} accelerator=cpu output_dir=run")
    assert (status, "lockstep.models.mlp.MLP there, models.mlp.MLP now" in said) == (2, True)


def test_the_upgrade_fills_in_what_is_missing_and_nothing_else():
    today = config(f"{MLP} task=classification").plain()
    assert upgrade_config(today, 2) == today
    assert upgrade_config({key: value for key, value in today.items() if key != "task"}, 1) == today | {"task": "auto"}
