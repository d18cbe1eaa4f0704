"""What Hydra's documentation says of any Hydra application."""

import csv
import json
import logging
import os
from pathlib import Path

import pytest
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from torch import nn

from lockstep.experiments.sweeps.runner import Runner
from lockstep.runs.folder import RunFolder
from tests.support import MLP, TINY_DATA, summary

SHORT = f"accelerator=cpu {MLP} train.max_steps=1"
WITNESS = f"accelerator=cpu {TINY_DATA} train.max_steps=1 model=custom model._target_={__name__}.witness"


def witness():
    """A model that notes where it was built."""
    hydra = HydraConfig.get()
    seen = {"cwd": str(Path.cwd()), "folder": hydra.runtime.output_dir, "variable": os.environ.get("VARIABLE")}
    Path(hydra.runtime.cwd, f"seen-{Path(hydra.runtime.output_dir).name}.json").write_text(json.dumps(seen))
    logging.getLogger("mine").info("built")
    return nn.Sequential(nn.Flatten(), nn.Linear(128, 4))


def seen(name):
    return json.loads(Path(f"seen-{name}.json").read_text())


class Noting(Callback):
    def on_job_end(self, config, job_return, **kwargs):
        Path(config.hydra.runtime.output_dir, "returned.txt").write_text(str(job_return.return_value))


@pytest.fixture(autouse=True)
def quick_and_tidy(monkeypatch, tmp_path):
    monkeypatch.setattr("lockstep.experiments.running.jobs.write_run_page", lambda _: None)
    monkeypatch.setattr("lockstep.experiments.sweeps.tabulation.write_sweep_page", lambda *_: None)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", "")


@pytest.fixture
def configs(monkeypatch):
    """Those that a command would train, which it then does not."""
    found = []

    def note(given):
        found.extend(given)
        raise SystemExit(0)

    monkeypatch.setattr("lockstep.experiments.running.jobs.run_together", note)
    monkeypatch.setattr(Runner, "run", lambda _, jobs: note(j.config for j in jobs))
    return found


def experiment(text, name="experiment/mine"):
    file = Path(f"conf/{name}.yaml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"# @package _global_\n{text}\n")
    return "+experiment=mine"


def files():
    return {path.name for path in Path().iterdir()} - {"conf"}


@pytest.mark.parametrize(
    ("text", "arguments", "folders"),
    [
        ("", "hydra.run.dir=out/${hydra.job.name}/${seed}", ["out/train/0"]),
        ("hydra: {sweep: {dir: a}}", "-m seed=1", ["a/0"]),
        ("hydra: {run: {dir: a}}", "output_dir=b", ["b"]),
        ("output_dir: b", "hydra.run.dir=a", ["a"]),
        ("", "hydra.run.dir=. output_dir=~/x", ["HOME/x"]),
        ("output_dir: ${hydra:runtime.output_dir}\nname: a\nhydra: {run: {dir: '~/${name}'}}", "name=b", ["HOME/b"]),
        ("", "-m seed=3,4 hydra.sweep.dir=~/s hydra.sweep.subdir=seed${seed}", ["HOME/s/seed3", "HOME/s/seed4"]),
        ("", "hydra.mode=MULTIRUN seed=3,4 output_dir=s/job${hydra:job.num}", ["s/job0", "s/job1"]),
    ],
)
def test_hydras_keys_choose_the_folder(command, configs, text, arguments, folders):
    status, output = command(f"train --config-dir conf {arguments} {experiment(text)}")
    assert (status, output) == (0, ""), output
    assert [config.output_dir.replace(os.environ["HOME"], "HOME") for config in configs] == folders
    assert files() <= {"home"}


@pytest.mark.slow
def test_jobs_get_the_folders_and_numbers_that_hydras_own_sweeper_gives(command):
    subdir = "hydra.sweep.subdir=${hydra.job.override_dirname}/${seed}"
    named = "hydra.job.config.override_dirname.exclude_keys=[seed] hydra.job.config.override_dirname.kv_sep=-"
    arguments = (
        f"train -m train.max_steps=0 ensemble.size=1 optimizer.lr=1e-2,2 seed=${{hydra:job.num}} {subdir} {named}"
    )
    assert command(f"{arguments} hydra.sweep.dir=ours")[0] == 0
    assert command(f"{arguments} hydra.sweep.dir=basic hydra/sweeper=basic")[0] == 0
    ours, basic = (
        sorted(f.parent.relative_to(top) for f in Path(top).rglob("summary.json")) for top in ("ours", "basic")
    )
    assert (ours, [folder.name for folder in ours]) == (basic, ["0", "1"])
    with Path("ours/results.csv").open() as file:
        assert [(Path(row["folder"]), row["status"]) for row in csv.DictReader(file)] == [(f, "finished") for f in ours]


def test_a_file_of_ones_own_has_helper_keys_and_a_sweep_that_the_command_line_overrides(command, configs):
    text = """
base_lr: 0.1
notes: for the paper
optimizer: {lr: "${base_lr}"}
train: {length: 3, epochs: "${.length}"}
hydra: {mode: MULTIRUN, sweeper: {params: {base_lr: "0.2,0.3", seed: "0,1"}}}
"""
    status, output = command(f"train --config-dir conf {experiment(text)} seed=5")
    assert (status, "notes has no effect" in output) == (0, True), output
    assert [(c.optimizer.lr, c.seed, c.train.epochs) for c in configs] == [(0.2, 5, 3), (0.3, 5, 3)]


def test_ones_own_primary_config_and_groups_on_the_search_path(command, configs):
    experiment("defaults: [train, {size: small}, _self_]", "main")
    for name, width in [("small", 3), ("large", 5)]:
        Path("more/size").mkdir(parents=True, exist_ok=True)
        Path(f"more/size/{name}.yaml").write_text(f"width: {width}")
    where = f"--config-path {Path('conf').absolute()} --config-name main"
    status, output = command(f"train {where} -m size=small,large seed=${{size.width}} hydra.searchpath=[file://more]")
    assert (status, [config.seed for config in configs]) == (0, [3, 5]), output


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("trian: {epochs: 3}", "", "There is no key trian"),
        ("train: {epoch: 3}", "", "Nearest: train.epochs"),
        ("unused: 1", "-m unused=1,2", "There is no key unused"),
        ("experiment: {seed: 1}", "", "@package _global_"),
        ("", "-m output_dir=s seed=0,1 hydra.sweep.subdir=same", "each job needs one of its own"),
        ("", "-m output_dir=s seed=0,1 hydra.sweep.subdir=../${seed}", "each job needs one of its own"),
        ("", "output_dir=conf/experiment/mine.yaml hydra.job.chdir=true", "Cannot use conf/experiment/mine.yaml"),
    ],
)
def test_a_mistake_is_still_refused(command, text, arguments, message):
    status, output = command(f"train --config-dir conf {arguments} {experiment(text)}")
    assert (status, message in output, files()) == (2, True, set()), output


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("", [("linear", "adam")]),
        ("schedule=cosine optimizer=adamw", [("cosine", "adamw")]),
        ("schedule=cosine schedule.name=constant", [("constant", "adam")]),
        ("-m schedule=cosine,constant", [("cosine", "adam"), ("constant", "adam")]),
    ],
)
def test_a_choice_on_the_command_line_wins_over_a_name_in_an_experiment(command, configs, arguments, names):
    mine = experiment("defaults: [{override /optimizer: adam}]\nschedule: {name: linear}\noptimizer: {name: adam}")
    status, output = command(f"train --config-dir conf {mine} {arguments}")
    assert (status, [(config.schedule.name, config.optimizer.name) for config in configs]) == (0, names), output


@pytest.mark.parametrize("text", ["defaults: [{override /data: digits}]", "seed: 1"])
def test_a_comment_above_the_package_line_is_named(command, text):
    mine = experiment(text)
    file = Path("conf/experiment/mine.yaml")
    file.write_text(f"# Mine.\n{file.read_text()}")
    status, output = command(f"train --config-dir conf {mine}")
    assert (status, "Put any comment below it" in output) == (2, True), output


def test_a_run_changes_its_directory_and_keeps_hydras_files_and_resumes(command):
    hydras = experiment("""
defaults: [{override /hydra/job_logging: default}]
hydra: {job: {chdir: true, name: mine}, output_subdir: .hydra}
""")
    Path("net.py").write_text(f"from {__name__} import witness")
    arguments = (
        f"train --config-dir conf {WITNESS} model.file=net.py model._target_=net.witness {hydras} hydra.run.dir=run"
    )
    for steps in (1, 2):
        status, output = command(f"{arguments} train.max_steps={steps}")
        assert (status, summary("run")["steps"]) == (0, steps), output
    assert seen("run")["cwd"] == seen("run")["folder"] == str(Path("run").absolute())
    assert "train.max_steps=2" in yaml.safe_load(Path("run/.hydra/overrides.yaml").read_text())
    assert "built" in Path("run/mine.log").read_text()


@pytest.mark.parametrize("launcher", ["local", "fused"])
@pytest.mark.slow
def test_each_job_gets_its_environment_and_callbacks_or_the_sweep_says_that_it_does_not(command, launcher):
    variable = "${hydra:job.num}" if launcher == "local" else "0"
    hydras = f"+hydra.job.env_set.VARIABLE={variable} +hydra.callbacks.mine._target_={__name__}.Noting"
    status, output = command(f"train -m {WITNESS} seed=0,1 launcher={launcher} {hydras} output_dir=s")
    assert status == 0, output
    assert (seen("0")["variable"], seen("0")["folder"]) == ("0", str(Path("s/0").absolute()))
    if launcher == "fused":
        assert "these do nothing for them: hydra.callbacks." in output
    else:
        assert seen("1")["variable"] == "1"
        assert float(Path("s/1/returned.txt").read_text()) == summary("s/1")["test"]["accuracy"]


@pytest.mark.slow
def test_a_sweep_under_joblib_gains_a_value_in_folders_of_its_own_naming(command):
    hydras = "hydra/launcher=joblib hydra.launcher.n_jobs=1 hydra.sweep.dir=s hydra.sweep.subdir=lr${optimizer.lr}"
    for rates in ("0.2,0.3", "0.1,0.2"):
        status, output = command(f"train -m {SHORT} {hydras} optimizer.lr={rates} seed=${{hydra:job.num}}")
        assert status == 0, output
    assert [RunFolder(Path(f"s/lr{lr}")).config()["seed"] for lr in (0.2, 0.3, 0.1)] == [0, 1, 2]
    assert files() == {"s"}
