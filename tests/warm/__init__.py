"""A `python` that starts at once, because it is a fork of a server that has imported torch and the other libraries.

Its `sys.executable` is the same, so ranks, workers and SLURM jobs start at once too. It has its caller's arguments,
folder, variables and open files, and passes on signals and the exit status. Lockstep itself is imported afresh.

It is not its caller's child, and takes its descendants with it when it is killed. So a test of who outlives whom, or of
what happens while Python starts or ends, needs a `COLD_PYTHON`.
"""

import atexit
import compileall
import os
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import psutil

COLD_PYTHON = sys.executable
_HERE = Path(__file__).parent


@cache
def warm_python():
    if sys.platform != "linux":  # elsewhere the system's libraries do not survive a fork
        return COLD_PYTHON
    folder = tempfile.TemporaryDirectory(prefix="warm-")
    python, address = Path(folder.name, "python"), Path(folder.name, "socket")
    write_program(python, COLD_PYTHON, "-IS", _HERE / "client.py", address)
    for package in (_HERE.parents[1] / "lockstep").iterdir():  # even under PYTHONDONTWRITEBYTECODE
        compileall.compile_dir(package, quiet=2)
    server = subprocess.Popen(
        [COLD_PYTHON, "-P", _HERE / "server.py", address, python],
        cwd=folder.name,
        env=os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert server.stdout.readline() == b"ready\n"
    atexit.register(lambda: (server.kill(), server.wait(), folder.cleanup()))
    return str(python)


def fork_of(process):
    """The process that does the work of one that was started as `warm_python()`, and that has the children."""
    if str(_HERE / "client.py") not in psutil.Process(process.pid).cmdline():
        return psutil.Process(process.pid)
    return psutil.Process(int(Path(warm_python()).with_name(f"{process.pid}.pid").read_text()))


def write_program(path, *words):
    """Write a program that runs these words, followed by its own arguments."""
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    path.chmod(0o755)
