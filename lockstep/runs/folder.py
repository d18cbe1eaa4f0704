"""A run folder: its lock, its frozen config, its summary, and what else it holds. Nothing here imports torch."""

import json
import os
import platform
import re
import subprocess
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

import lockstep
from lockstep.core.environment import redacted
from lockstep.core.errors import UserError
from lockstep.core.files import PARTIAL, printable, to_json, write_atomically
from lockstep.core.yaml_limits import LOADER, check_yaml
from lockstep.migration.configs import step_of_undated_weights, upgrade_config

FORMAT_VERSION = 3
PAGE = "report.html"
TRANSFORMERS = "transformers"  # the folder with the tokenizer and the config of model=hf
_HEADER = "# A Lockstep run, format "
_HYDRAS_FILES = ("hydra.yaml", "overrides.yaml")
_LOCK = ".lock"
_LOCK_SECONDS = 0.5  # outlasts a process that only looks whether the lock is held
_CHECKPOINT = re.compile(r"step-(\d{9})\.safetensors")
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_CHUNK = 2**22  # bytes
COMMIT_FILE = "COMMIT"  # in a snapshot, which has no repository to ask


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a folder against other processes. The lock dies with this one, and a folder left empty is removed."""
    existed = path.exists()
    lock = FileLock(path / _LOCK, timeout=_LOCK_SECONDS)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(f"Another process is using {path}. Wait for it, or choose another output_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot use {path}: {error.strerror}. Choose another output_dir.") from error
    try:
        yield
    finally:
        if not existed and is_vacant(path):
            with suppress(OSError):
                (path / _LOCK).unlink()
                path.rmdir()
        lock.release()


def _is_in_use(path: Path) -> bool:
    """Where the lock cannot be tried, as in someone else's folder, it counts as held."""
    try:
        with FileLock(path / _LOCK, timeout=0):
            return False
    except OSError:  # a timeout is one
        return True


def is_vacant(path: Path) -> bool:
    """Whether nothing is there, but for what a process that was killed before its first write leaves."""
    return not any(contents(path)) if path.is_dir() else not path.exists()


def contents(path: Path) -> Iterator[str]:
    """The names in a folder, without the lock, unfinished writes, and what Hydra can be asked to put there first."""

    def is_incidental(entry: Path) -> bool:
        if entry.name in (_LOCK, ".hydra") or entry.suffix in (PARTIAL, ".log"):
            return True
        return all(os.path.isfile(entry / name) for name in _HYDRAS_FILES)  # noqa: PTH113 (Path's raises where it may not look)

    return (entry.name for entry in path.iterdir() if not is_incidental(entry))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def config(self) -> dict[str, Any] | None:
        """The frozen config in today's format, or None for a free folder. One that holds anything else is refused."""
        if (shown := printable(str(self.path))) != str(self.path):
            raise UserError(f"safetensors opens only paths that are UTF-8, which {shown} is not. Rename the folder.")
        if is_vacant(self.path):
            return None
        file = self.path / "config.yaml"
        text = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
        if not text.startswith(_HEADER):
            raise UserError(f"{self.path} holds something other than a Lockstep run. Choose another folder.")
        version = text.partition("\n")[0].removeprefix(_HEADER).strip()
        if version not in map(str, range(1, FORMAT_VERSION + 1)):
            raise UserError(
                f"{self.path} has format {version}, and this Lockstep reads up to {FORMAT_VERSION}. Upgrade it."
            )
        check_yaml(text, file)
        with suppress(yaml.YAMLError):
            config = yaml.load(text, LOADER)
            if isinstance(config, dict):
                return upgrade_config(config, int(version))
        raise UserError(f"{file} is damaged. Restore it, or choose another folder.")

    def begin(self, config: dict[str, Any], summary: dict[str, Any]) -> None:
        """Take on a config. The old outcome goes first, so that no kill leaves it beside one that asks for more."""
        (self.path / PAGE).unlink(missing_ok=True)
        if is_vacant(self.path):  # which only the config makes a run
            self._freeze(config)
            self.summarize(summary)
        else:
            self.summarize(summary)
            self._freeze(config)

    def _freeze(self, config: dict[str, Any]) -> None:
        text = yaml.dump(config, Dumper=_DUMPER, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", f"{_HEADER}{FORMAT_VERSION}\n{text}")

    def data_info(self) -> dict[str, Any] | None:
        """What the run knows of its data, or None before it has met it."""
        file = self.path / "data.json"
        try:
            return json.loads(file.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise UserError(f"{file} is damaged. Restore it, or delete it and train again.") from error

    def keep(self, name: str, content: dict[str, Any]) -> None:
        write_atomically(self.path / f"{name}.json", to_json(content, indent=2))

    def summary(self) -> dict[str, Any]:
        """Empty if there is none. A damaged one counts as none: running again rebuilds it from the checkpoint."""
        try:
            summary = json.loads((self.path / "summary.json").read_bytes())
        except (OSError, ValueError):
            return {}
        return summary if isinstance(summary, dict) else {}

    def current_summary(self) -> dict[str, Any]:
        """The summary, put right where the run was killed and so could not say how it ended."""
        summary = self.summary()
        if summary.get("status", "running") != "running" or not (self.path / "config.yaml").exists():
            return summary
        if _is_in_use(self.path) or self.summary() != summary:  # or it has just ended
            return self.summary()
        error = "It was killed. To resume, run the same command with this folder as its output_dir."
        return summary | {"status": "interrupted", "steps": max(self.checkpoints(), default=0), "error": error}

    def summarize(self, summary: dict[str, Any]) -> None:
        error = {"error": redacted(summary["error"])} if summary.get("error") else {}
        self.keep("summary", summary | error | {"format_version": FORMAT_VERSION})

    def checkpoints(self) -> dict[int, Path]:
        """By step, the newest first."""
        folder = self.path / "checkpoints"
        names = (_CHECKPOINT.fullmatch(path.name) for path in (folder.iterdir() if folder.is_dir() else ()))
        return dict(sorted(((int(name[1]), folder / name[0]) for name in names if name), reverse=True))

    def weights(self, stem: str = "model") -> Path:
        return self.path / f"{stem}.safetensors"

    def weights_step(self, stem: str = "model") -> int | None:
        """The step at which the run ended and wrote these weights, or None if they are missing or damaged."""
        try:
            with safe_open(self.weights(stem), "numpy") as file:
                header = file.metadata() or {}
        except (OSError, SafetensorError):
            return None
        if not is_intact(self.weights(stem)):
            return None
        return int(header["step"]) if "step" in header else step_of_undated_weights(self.summary())

    def is_trained(self) -> bool:
        """Whether there are weights or checkpoints, which beginning again would lose."""
        return bool(self.checkpoints()) or any(self.weights(stem).exists() for stem in ("model", "best"))

    def is_complete(self) -> bool:
        """Whether the run has finished, and still has all that using it needs."""
        summary = self.summary()
        stems = ("model", "best") if "best" in summary else ("model",)
        return (
            summary.get("status") == "finished"
            and all(self.weights_step(stem) == summary["steps"] for stem in (*stems, *summary.get("state_files", ())))
            and (self.path / "data.json").is_file()
        )


def checksum(notes: str, tensors: Iterable[tuple[str, Iterable[bytes | memoryview]]]) -> str:
    """That in a safetensors file's header: a CRC-32 of its notes, and of each tensor's name and bytes, by name."""
    crc = zlib.crc32(notes.encode())
    for name, chunks in tensors:
        crc = zlib.crc32(name.encode(), crc)
        for chunk in chunks:
            crc = zlib.crc32(chunk, crc)
    return str(crc)


def is_intact(path: Path) -> bool:
    """Whether a file that safetensors opens agrees with its checksum, if it has one."""
    status = path.stat()
    return _is_intact(path.absolute(), status.st_ino, status.st_ctime_ns)


@lru_cache(maxsize=2**14)  # a sweep asks about each job several times
def _is_intact(path: Path, *_version: int) -> bool:
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header = entries.pop("__metadata__", None) or {}
        data = file.tell()
        tensors = ((name, _chunks(file, data, *entries[name]["data_offsets"])) for name in sorted(entries))
        return "crc32" not in header or header["crc32"] == checksum(header.get("notes", ""), tensors)


def _chunks(file: BinaryIO, data: int, start: int, end: int) -> Iterator[bytes]:
    file.seek(data + start)
    for position in range(start, end, _CHUNK):
        yield file.read(min(_CHUNK, end - position))


@cache
def provenance() -> dict[str, Any]:
    versions = {"lockstep": lockstep.__version__, "python": platform.python_version()}
    return {"versions": versions | {name: version(name) for name in ("torch", "numpy")}, "git_commit": _commit()}


def _commit() -> str | None:
    """The git commit that this code runs from, with `-dirty` if it was edited. An installed copy has none."""
    root = Path(lockstep.__file__).parents[1]
    if not (root / ".git").exists():
        return (root / COMMIT_FILE).read_text() if (root / COMMIT_FILE).is_file() else None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
