"""An installed Lockstep beside a project that has folders of the same names as its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lockstep.native.build import supported
from tests.support import ROOT, TINY_DATA, cli, summary, weights

FOLDERS = ("conf", "data", "experiments", "launch", "models")
GPT = """
from torch import nn
from models.layers import Block
from . import layers

class GPT(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), Block(128, 5), layers.Block(5, num_classes))
"""
# The project's own modules, some named as Lockstep's are, and two that only Lockstep has.
IMPORTS = """
import importlib.util
import conf.train, data.loader, experiments.train, experiments.cli, launch.slurm, models.mlp
modules = conf.train, data.loader, experiments.train, experiments.cli, launch.slurm, models.mlp
print(*(module.OWNER for module in modules))
print(*(importlib.util.find_spec(name) for name in ("models.vit", "data.cifar")))
"""
OWN_GPT = f"{TINY_DATA} model=custom model._target_=models.gpt.GPT train.max_steps=2"


def project(with_init, folder=Path()):
    for name in ("conf/train", "data/loader", "experiments/train", "experiments/cli", "launch/slurm", "models/mlp"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text("OWNER = 'user'")
    for name in FOLDERS if with_init else ():
        (folder / name / "__init__.py").touch()
    (folder / "models/layers.py").write_text("from torch.nn import Linear as Block")
    (folder / "models/gpt.py").write_text(GPT)


def install(source, folder):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, source], check=True)
    return folder


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which the checkout's files have been installed. It stands after the project on the path."""
    return install(ROOT, tmp_path_factory.mktemp("installed") / "site")


def installed(site, *arguments):
    """Without the `site` module, through which the checkout itself would be found."""
    libraries = [entry for entry in sys.path if entry.endswith("site-packages")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *libraries])}
    result = subprocess.run([sys.executable, "-S", *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("with_init", [False, True])
def test_it_changes_no_import_of_the_project_and_finds_its_model(site, with_init):
    project(with_init)
    assert {entry.name for entry in site.iterdir() if entry.suffix != ".dist-info"} == {
        "bin",
        "experiments",
        "hydra_plugins",
        "lockstep",
    }
    assert installed(site, "-c", IMPORTS).split() == ["user"] * 6 + ["None"] * 2
    installed(site, site / "bin/lockstep", "train", "-m", *OWN_GPT.split(), "output_dir=sweep")
    assert weights("sweep/0")["1.weight"].shape == (5, 128)
    assert Path("sweep/0/report.html").exists(), "the templates are missing"
    assert summary("sweep/0")["git_commit"] is None, "it ran from the checkout"


@pytest.mark.slow
@pytest.mark.skipif(not supported(), reason="the kernel needs AVX2")
def test_it_builds_the_native_kernel(site, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    said = installed(site, site / "bin/lockstep", "train", *TINY_DATA.split(), "precision=fp8", "train.max_steps=1")
    assert "multiplied by the native" in said
    assert len(list(Path("cache").rglob("*.so"))) == 1


@pytest.mark.slow
def test_a_git_url_installs_the_same_files(site, tmp_path):
    def contents(folder):
        files = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc")
        return {file: (folder / file).read_bytes() for file in files if file.name not in ("RECORD", "direct_url.json")}

    files = subprocess.run(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, capture_output=True)
    existing = b"\0".join(name for name in files.stdout.split(b"\0") if name and os.path.lexists(ROOT / name.decode()))
    git = ["git", "-C", ROOT, f"--git-dir={tmp_path}/repository", "--work-tree=."]
    subprocess.run(["git", "init", "-q", "--bare", "repository"], check=True)
    subprocess.run([*git, "add", "--pathspec-from-file=-", "--pathspec-file-nul"], input=existing, check=True)
    subprocess.run(
        [*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "All"], check=True
    )
    assert contents(install(f"git+file://{tmp_path}/repository", tmp_path / "site")) == contents(site)


@pytest.mark.slow
def test_the_commands_still_run_as_modules(site):
    assert "Usage" in installed(site, "-m", "experiments.train", "--help")


@pytest.mark.parametrize("with_init", [False, True])
def test_a_model_imports_its_neighbours(with_init, command):
    project(with_init)
    try:
        assert command(f"train {OWN_GPT} output_dir=run")[0] == 0
    finally:
        forget_the_project()
    assert weights("run")["1.weight"].shape == (5, 128)


def test_a_model_in_another_project_is_found_by_its_file(command):
    project(True, Path("elsewhere"))
    try:
        status, said = command(f"train {OWN_GPT} model.file=elsewhere/models/gpt.py output_dir=run")
    finally:
        forget_the_project()
    assert status == 0, said


def forget_the_project():
    for name in [name for name in sys.modules if name.partition(".")[0] == "models"]:
        del sys.modules[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train", "parity", "verdict", "report", "evaluate", "predict", "export", "doctor"])
def test_no_command_imports_a_module_of_the_project(name):
    for package in ("conf", "data", "launch", "models"):
        Path(f"{package}.py").write_text("raise SystemExit('the wrong package')")
    assert cli("--help", name, cold=True).returncode == 0


@pytest.mark.slow
def test_the_ranks_find_the_model_too():
    project(True)
    Path("experiments/__init__.py").unlink()
    Path("experiments/train.py").unlink()
    assert cli(f"{OWN_GPT} launcher=torchrun").returncode == 0
