"""No command loses a file, leaks a secret, runs a stranger's code or hangs on absurd input."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from lockstep.core.errors import UserError
from lockstep.launch import slurm
from tests.support import MLP, ROOT, TINY_DATA, cli, run, same_bits, summary, weights

pytestmark = pytest.mark.usefixtures("without_pages")

TABLE = "data=csv data.path=table.csv data.target=y train.epochs=1 accelerator=cpu"
SECRET = "hf_0123456789abcdefghij"
REMOTE = f"""
import torch

def rows(token, fail=False):
    if fail or token != {SECRET[::-1]!r}[::-1]:
        raise RuntimeError(f"Bad token {{token}}")
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
"""
OWN_DATA = "data=custom data._target_=far_away.rows train.epochs=1 accelerator=cpu"


def contents(folder="."):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def holding(text, folder):
    return [str(file) for file, content in contents(folder).items() if text.encode() in content]


@pytest.mark.pages
def test_an_output_replaces_only_what_the_command_wrote(command):
    Path("table.csv").write_text("a,y\n" + "".join(f"{i * 37 % 101 / 7},{i % 2}\n" for i in range(40)))
    Path("new.csv").write_text("a\n1\n")
    run(TABLE)
    for name in ("mine.csv", "mine.json", "mine.pt2", "other.pt2.json"):
        Path(name).write_text('{"test": 1, "notes": 2}')
    Path("splits.json").write_text('{"val": [1], "test": [2]}')
    assert command("export run=run output=edited.pt2")[0] == 0
    Path("edited.pt2").write_text("optimised by hand")
    Path("share").mkdir()
    Path("share/report.html").write_text("mine")
    before = contents()
    assert command(f"parity {MLP} output_dir=share")[0] == 2
    for arguments in (
        "predict input=new.csv output=table.csv",
        "predict input=new.csv output=mine.csv",
        "evaluate output=run/model.safetensors",
        "evaluate output=run/summary.json",
        "evaluate output=mine.json",
        "evaluate output=splits.json",
        "export output=edited.pt2",
        "export output=mine.pt2",
        "export output=other.pt2",
    ):
        status, output = command(f"{arguments} run=run")
        assert (status, "overwrite=true" in output) == (2, True), output
    assert contents() == before
    for arguments in ("predict input=new.csv output=mine.csv", "evaluate output=mine.json", "export output=mine.pt2"):
        assert command(f"{arguments} run=run overwrite=true")[0] == command(f"{arguments} run=run")[0] == 0


def test_a_secret_from_the_environment_is_stored_as_its_reference(command, monkeypatch):
    Path("far_away.py").write_text(REMOTE)
    monkeypatch.setenv("MY_TOKEN", SECRET)
    arguments = f"train -m {OWN_DATA} +data.token=${{oc.env:MY_TOKEN}} seed=0,1 output_dir=out/sweep"
    assert command(arguments)[0] == 0
    assert command(f"{arguments} +data.fail=true output_dir=out/failed")[0] == 2
    assert "token: ${oc.env:MY_TOKEN}" in Path("out/sweep/0/config.yaml").read_text()
    assert command("evaluate run=out/sweep/0 allow_custom=true")[0] == 0
    assert holding(SECRET, "out") == []
    monkeypatch.delenv("MY_TOKEN")
    assert "need the environment variable MY_TOKEN" in command("evaluate run=out/sweep/0 allow_custom=true")[1]


@pytest.mark.parametrize(
    ("argument", "refused"),
    [
        (f"token={SECRET}", True),
        (f"login={SECRET}", True),
        ("accessToken=0123456789abcdef", True),
        ("password=48151623", True),
        ("url='postgresql://ann:0123456789@db.invalid/x'", True),
        ("headers={Authorization:a0123456789}", True),
        ("url='postgresql://ann:${oc.env:MY_TOKEN}@db.invalid:5432/x'", False),
        ("pad_token=0", False),
        ("source=hf_hub_download_of_a_long_name", False),
    ],
)
def test_a_secret_that_is_typed_out_is_refused(command, argument, refused, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    status, output = command(f"train {OWN_DATA} +data.{argument}")
    assert (status, "looks like a secret" in output, "0123456789" in output) == (2, refused, False)


@pytest.mark.slow
def test_wandb_gets_no_secret_and_no_test_text():
    Path("text.txt").write_text("a" * 900 + "qzjxkvwy" * 13)
    Path("own_optimizer.py").write_text("import torch\ndef sgd(params, lr, token): return torch.optim.SGD(params, lr)")
    arguments = "model=gpt model.width=8 model.heads=1 data=text data.path=text.txt data.context=16 train.max_steps=1"
    optimizer = "optimizer=custom optimizer._target_=own_optimizer.sgd +optimizer.token=${oc.env:MY_TOKEN}"
    result = cli(f"{arguments} {optimizer} logger=wandb logger.offline=true output_dir=run", MY_TOKEN=SECRET)
    assert result.returncode == 0, result.stderr
    assert holding("oc.env:MY_TOKEN", "run/wandb")
    assert holding(SECRET, "run") == holding(summary("run")["sample"]["prompt"], "run/wandb") == []


@pytest.mark.slow
def test_slurm_gets_no_secret_and_no_private_file(cluster):
    subprocess.run(["git", "init", "-q"], check=True)
    Path(".gitignore").write_text("private/\nfar_away.py\n")
    Path("private").mkdir()
    Path("private/settings.py").write_text(f"KEY = {SECRET!r}")
    Path("far_away.py").write_text(REMOTE)
    Path("far_away.py").chmod(0o600)
    Path("later.py").touch()
    token = "+data.token=${oc.env:MY_TOKEN} launcher.setup=['TOKEN=${oc.env:MY_TOKEN}']"
    result = cli(f"{OWN_DATA} {token} launcher=slurm launcher.wait=true output_dir=run", MY_TOKEN=SECRET)
    assert result.returncode == 0, (result.stderr, [log.read_text() for log in Path().rglob("*.out")])
    assert holding(SECRET, "run") == []
    copies = Path("run/slurm/code-1/yours")
    assert (copies / "far_away.py").stat().st_mode & 0o777 == 0o600
    assert (copies / "later.py").exists()


@pytest.mark.parametrize("output", ["net.pt2", pytest.param("net.onnx", marks=pytest.mark.slow)])
def test_an_exported_model_has_no_source_and_no_paths(command, output):
    Path("exported_net.py").write_text(
        "from torch import nn\nclass Net(nn.Linear):\n    def __init__(self): super().__init__(128, 4)\n"
        "    def forward(self, x): return super().forward(x.flatten(1)).tanh()  # a trade secret\n"
    )
    own = f"{TINY_DATA} model=custom model.file=exported_net.py model._target_=Net train.epochs=1"
    run(own)
    assert command(f"export run=run allow_custom=true output={output}")[0] == 0
    content = Path(output).read_bytes() + Path(f"{output}.json").read_bytes()
    if output.endswith(".pt2"):
        content += b"".join(map(zipfile.ZipFile(output).read, zipfile.ZipFile(output).namelist()))
    assert [text for text in ("trade secret", ".py", str(Path.cwd()), sys.prefix) if text.encode() in content] == []


@pytest.mark.parametrize(
    "start", [["-m", "experiments.report"], ["-P", "-c", "import lockstep.experiments.cli as c; c.main()", "report"]]
)
@pytest.mark.pages
def test_a_report_runs_no_code_of_the_folder_and_writes_through_no_link(start):
    run(f"{MLP} train.epochs=1")
    Path("run/jinja2.py").write_text("open('../ran', 'w')")
    Path("precious").write_text("kept")
    Path("run/report.html.partial").symlink_to("../precious")
    subprocess.run([sys.executable, *start, "run=."], cwd="run", env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert (Path("ran").exists(), Path("precious").read_text()) == (False, "kept")


def test_weights_that_are_damaged_inside_are_noticed_and_written_again(command):
    run(f"{MLP} train.epochs=1")
    whole = {name: tensor.clone() for name, tensor in weights("run").items()}
    file = Path("run/model.safetensors")
    file.write_bytes(file.read_bytes()[:-400] + bytes(400))
    np.save("inputs.npy", np.zeros((1, 2, 8, 8)))
    for arguments in (
        "evaluate run=run",
        "predict run=run input=inputs.npy output=out.csv",
        f"train {MLP} model.init_from=run",
    ):
        status, output = command(arguments)
        assert (status, "is damaged" in output) == (2, True), output
    run(f"{MLP} train.epochs=1")
    assert same_bits(weights("run"), whole)


@pytest.fixture
def fake_slurm(monkeypatch):
    """Its squeue fails as many times as the file `failures` has lines. `calls` gets each command."""
    Path("bin").mkdir()
    scripts = {
        "squeue": "[ -s failures ] && sed -i 1d failures && exit 1; printf '%s RUNNING\\n' 77 1_0 1_1 2_0 2_1",
        "scontrol": "echo 'MaxArraySize            = 2'",
        "sbatch": 'grep -h "SBATCH --array" "$1" >> calls; echo "Submitted batch job $(grep -c sbatch calls)"',
        "srun": "",
    }
    for name, script in scripts.items():
        Path("bin", name).write_text(f'#!/bin/sh\necho "{name} $@" >> calls\n{script}\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setattr("time.sleep", lambda _: None)
    return lambda: Path("calls").read_text()


def test_a_job_requeues_itself_although_squeue_fails_once(fake_slurm, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    Path("failures").write_text("\n")
    slurm.requeue()
    assert (fake_slurm().count("squeue --jobs=77 "), "scontrol requeue 77" in fake_slurm()) == (2, True)
    Path("failures").write_text("\n" * 99)
    with pytest.raises(UserError, match="Run the command again"):
        slurm.requeue()


def test_a_large_array_is_divided_and_a_silent_squeue_submits_nothing_twice(fake_slurm, command):
    arguments = f"train -m {MLP} launcher=slurm launcher.parallel=4 accelerator=cpu seed=0,1,2,3 output_dir=sweep"
    assert command(arguments)[0] == 0
    assert [summary(f"sweep/{job}")["slurm_job"] for job in range(4)] == ["1_0", "1_1", "2_0", "2_1"]
    assert (fake_slurm().count("--array=0-1%2"), "scontrol release 1,2" in fake_slurm()) == (2, True)
    Path("failures").write_text("\n" * 99)
    status, output = command(arguments)
    assert (status, "squeue does not answer" in output, fake_slurm().count("sbatch")) == (2, True, 2)


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10))


@pytest.mark.parametrize(
    "text", ["a: " + "[" * 5000 + "]" * 5000, ALIASES, "a: &a [*a]"], ids=["deep", "wide", "cycle"]
)
@pytest.mark.pages
def test_absurd_yaml_is_refused_with_the_limit(command, text):
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/absurd.yaml").write_text(f"# @package _global_\n{text}")
    Path("run").mkdir()
    Path("run/config.yaml").write_text(f"# A Lockstep run, format 2\n{text}")
    deep = "[" * 5000 + "]" * 5000
    for arguments in ("train --config-dir configs experiment=absurd", "report run=run", f"train model.hidden={deep}"):
        status, output = command(arguments)
        assert (status, "which is the limit" in output) == (2, True), output


def test_an_absurd_number_of_tokens_is_refused_with_the_limit(command):
    Path("text.txt").write_text("to be or not " * 80)
    run("model=gpt model.width=8 model.heads=1 data=text data.path=text.txt data.context=8 train.max_steps=0")
    status, output = command("predict run=run prompt=to tokens=1000000000000")
    assert (status, "limit of 100,000" in output) == (2, True)
