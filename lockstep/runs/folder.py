"""A run folder: its lock, its frozen config and its summary. Nothing here imports torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from lockstep.core.errors import UserError
from lockstep.core.files import PARTIAL, to_json, write_atomically
from lockstep.runs.upgrade import upgrade_config

FORMAT_VERSION = 2
PAGE = "report.html"
TRANSFORMERS = "transformers"  # the folder with the tokenizer and the config of model=hf
_HEADER = "# A Lockstep run, format "
_LOCK = ".lock"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a folder against other processes. The lock dies with this one, and a folder left empty is removed."""
    existed = path.exists()
    lock = FileLock(path / _LOCK, timeout=0)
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


def is_vacant(path: Path) -> bool:
    """Whether nothing is there, but for what a process that was killed before its first write leaves."""
    if not path.is_dir():
        return not path.exists()
    return all(entry.name == _LOCK or entry.suffix == PARTIAL for entry in path.iterdir())


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def config(self) -> dict[str, Any] | None:
        """The frozen config in today's format, or None for a free folder. One that holds anything else is refused."""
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
        with suppress(yaml.YAMLError):
            if isinstance(config := yaml.load(text, _LOADER), dict):
                return upgrade_config(config, int(version))
        raise UserError(f"{file} is damaged. Restore it, or choose another folder.")

    def freeze(self, config: dict[str, Any]) -> None:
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
            return json.loads((self.path / "summary.json").read_bytes())
        except (OSError, ValueError):
            return {}

    def summarize(self, summary: dict[str, Any]) -> None:
        self.keep("summary", {"format_version": FORMAT_VERSION, **summary})
