"""Choosing the kernel's path for this CPU, and building it once into a cache that processes share."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from lockstep.core.errors import UserError
from lockstep.core.files import replacing
from lockstep.core.torch_private import constant_when_compiled, cpu_features

log = logging.getLogger(__name__)

AUTO, REFERENCE, ONEDNN = "auto", "reference", "onednn"
# The instructions that each path needs, the fastest path first. oneDNN is worth its calls only where it has AMX.
PATHS = {
    ONEDNN: ("avx512f", "avx512bf16"),
    "avx512_bf16": ("avx512f", "avx512bf16"),
    "avx512": ("avx512f",),
    "avx2": ("avx2", "fma"),
}
_SOURCES = Path(__file__).parent
# Fusing a multiplication with an addition would round otherwise than the reference does.
_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=off")


class Choice(NamedTuple):
    path: str
    obstacle: str = ""  # why it is the reference, if that was not asked for

    def __str__(self) -> str:
        return "the reference, in torch's operations" if self.path == REFERENCE else f"the native {self.path} kernel"


def requested() -> str:
    asked = os.environ.get("LOCKSTEP_KERNEL") or AUTO
    if asked not in (AUTO, REFERENCE, *PATHS):
        raise UserError(f"LOCKSTEP_KERNEL must be one of {', '.join([AUTO, *PATHS, REFERENCE])}, not {asked!r}.")
    return asked


def supported() -> list[str]:
    return [path for path, needed in PATHS.items() if cpu_features().issuperset(needed)]


@cache
def choose(asked: str) -> Choice:
    """The path that will run, which this builds if need be. One that is asked for by name runs or is refused."""
    if asked == REFERENCE:
        return Choice(REFERENCE)
    paths = [path for path in supported() if path == asked or (asked == AUTO and path != ONEDNN)]
    if asked == AUTO and ONEDNN in supported() and "amx" in cpu_features():
        paths.insert(0, ONEDNN)
    try:
        if not paths or platform.system() != "Linux":
            raise UserError(f"the kernel needs Linux and a CPU with {'AVX2' if asked == AUTO else 'its instructions'}")
        library(paths[0])
    except UserError as error:
        if asked != AUTO:
            raise UserError(f"LOCKSTEP_KERNEL={asked} cannot run: {error}. Unset it.") from error
        return Choice(REFERENCE, str(error))
    return Choice(paths[0])


@cache
def library(path: str, kernel: str = "quantized_matmul") -> ctypes.CDLL:
    flags = [*_FLAGS, *(f"-m{feature}" for feature in PATHS[path])]
    source = _SOURCES / f"{kernel}.cpp"
    texts = [file.read_bytes() for file in (source, *sorted(_SOURCES.glob("*.h")))]
    # Machines that share a home folder may differ in their system libraries.
    digest = hashlib.sha256(repr((texts, flags, platform.libc_ver())).encode()).hexdigest()[:16]
    built = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", f"lockstep/kernels/{digest}.so").expanduser()
    try:
        if not built.exists():
            with FileLock(built.with_suffix(".lock")):
                if not built.exists():
                    _compile(source, flags, built)
        return ctypes.CDLL(str(built))
    except OSError as error:
        raise UserError(f"its cache cannot be used ({error}). Name another folder in XDG_CACHE_HOME") from error


def _compile(source: Path, flags: list[str], target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    with replacing(target, durable=True) as partial:
        try:
            subprocess.run([*compiler, *flags, source, "-o", partial], capture_output=True, text=True, check=True)
        except FileNotFoundError as error:
            raise UserError(f"{compiler[0]} was not found. Install it, or name another C++ compiler in CXX") from error
        except subprocess.CalledProcessError as error:
            cause = next((line for line in error.stderr.splitlines() if "error" in line), f"status {error.returncode}")
            raise UserError(f"{compiler[0]} cannot build the kernel ({cause}). Name g++ 10 or later in CXX") from error
        try:
            ctypes.CDLL(str(partial))  # before it is kept, since a compiler may be newer than the system's libraries
        except OSError as error:
            partial.unlink()
            raise UserError(f"what {compiler[0]} builds does not load ({error}). Name another in CXX") from error


@constant_when_compiled
def path_for(asked: str) -> str:
    """The path for a matmul that is about to run."""
    choice = choose(asked)
    if choice.obstacle:
        _warn_once(choice.obstacle)
    return choice.path


@cache
def _warn_once(obstacle: str) -> None:
    log.warning(f"Quantised matmuls are several times slower without the native kernel: {obstacle}.")
