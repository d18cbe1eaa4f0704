"""How the native kernel comes to be on a machine, and what happens where it cannot."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from lockstep import quantize
from lockstep.core.errors import UserError
from lockstep.native import build
from tests.support import TINY_DATA, summary

pytestmark = pytest.mark.skipif(not build.supported(), reason="the kernel needs AVX2")
TRAIN = f"train {TINY_DATA} precision=mxfp8 train.max_steps=1 accelerator=cpu output_dir=run"


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    """An empty cache, and a process that has not yet looked at it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.delenv("LOCKSTEP_KERNEL", raising=False)
    remembered = build.choose, build.library, build._warn_once
    for function in remembered:
        function.cache_clear()
    yield
    for function in remembered:
        function.cache_clear()


def compiler(monkeypatch, script):
    Path("compiler").write_text(f"#!/bin/sh\n{script}\n")
    Path("compiler").chmod(0o755)
    monkeypatch.setenv("CXX", str(Path("compiler").resolve()))


@pytest.mark.usefixtures("new_machine")
@pytest.mark.slow
def test_processes_that_start_together_build_it_once_and_later_ones_need_no_compiler(monkeypatch):
    compiler(monkeypatch, 'echo >> builds; exec g++ "$@"')
    code = "from lockstep.native.build import choose; print(choose('auto').path)"
    processes = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (path,) = {process.communicate()[0].strip() for process in processes}
    assert Path("builds").read_text() == "\n"
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.choose("auto") == (path, "")
    assert path in build.PATHS


@pytest.mark.usefixtures("new_machine")
@pytest.mark.parametrize(
    "cause", ["no-such-compiler was not found", "error: too old", "does not load", "XDG_CACHE_HOME"]
)
def test_without_it_the_reference_runs_and_one_line_says_why(cause, monkeypatch, command):
    if cause == "XDG_CACHE_HOME":
        Path("a cache").write_text("a file")
    elif cause == "does not load":
        compiler(monkeypatch, 'for last; do :; done; echo no library > "$last"')
    elif "error" in cause:
        compiler(monkeypatch, f"echo 'In kernel.cpp\n{cause}' >&2; exit 1")
    else:
        monkeypatch.setenv("CXX", "no-such-compiler")
    status, said = command(TRAIN)
    assert (status, said.count(cause), "multiplied by the reference" in said) == (0, 1, True), said
    assert summary("run")["precision"]["kernel"] == "reference"
    assert cause in command("doctor")[1]
    assert not list(Path().rglob("*.so*"))


def test_the_opening_lines_and_the_doctor_name_the_path(monkeypatch, command):
    monkeypatch.setenv("LOCKSTEP_KERNEL", "avx2")
    assert "multiplied by the native avx2 kernel" in command(TRAIN)[1]
    assert summary("run")["precision"]["kernel"] == "avx2"
    assert "the native avx2 kernel" in command("doctor")[1]


@pytest.mark.usefixtures("new_machine")
@pytest.mark.parametrize(
    ("features", "path"),
    [
        ("avx2 fma", "avx2"),
        ("avx2 fma avx512f", "avx512"),
        ("avx2 fma avx512f avx512bf16", "avx512_bf16"),
        ("avx2 fma avx512f avx512bf16 amx", "onednn"),
        ("", "reference"),
    ],
)
def test_the_path_follows_from_the_cpu(features, path, monkeypatch):
    monkeypatch.setattr(build, "cpu_features", lambda: set(features.split()))
    monkeypatch.setattr(build, "library", lambda _: None)
    assert build.choose("auto").path == path


@pytest.mark.usefixtures("new_machine")
def test_a_path_that_is_named_runs_or_is_refused(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_KERNEL", "avx3")
    with pytest.raises(UserError, match=r"must be one of auto, .*avx2, reference, not 'avx3'"):
        quantize(nn.Linear(4, 4), "fp8")
    monkeypatch.setenv("LOCKSTEP_KERNEL", "avx512")
    monkeypatch.setattr(build, "cpu_features", lambda: {"avx2", "fma"})
    with pytest.raises(UserError, match=r"LOCKSTEP_KERNEL=avx512 cannot run: .* its instructions"):
        quantize(nn.Linear(4, 4), "fp8")(torch.ones(4))
