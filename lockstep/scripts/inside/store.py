"""The files of a record. Only the standard library is used here, so that both the script and the command can read them.

A record is a folder with `record.json`, which gives the format and the numbers of steps and ranks, and `steps.zip`. The
archive has a JSON document for each rank and step, as `0-1.json`. Those refer to arrays of little-endian float32 by
a hash of their bytes, which is also their name in the archive. So what ranks or steps have in common is stored once.
"""

import hashlib
import json
import os
import zipfile
from pathlib import Path
from typing import Any

FORMAT = 1
HEADER, ARCHIVE = "record.json", "steps.zip"
BATCH = "batch"  # stands for an argument's name, in a tensor that came from a DataLoader
Document = dict[str, Any]


class Draft:
    """A record that a script's ranks are writing: the archive's members as files, and how each rank ended."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add_array(self, content: bytes) -> str:
        name = hashlib.sha256(content).hexdigest()[:20]
        if not (self.folder / name).exists():
            self._write(name, content)
        return name

    def add_step(self, rank: int, step: int, document: Document) -> None:
        self._write(f"{rank}-{step}.json", json.dumps(document).encode())

    def step(self, rank: int, step: int) -> Document | None:
        file = self.folder / f"{rank}-{step}.json"
        return json.loads(file.read_bytes()) if file.exists() else None

    def count_steps(self, rank: int) -> int:
        return len(list(self.folder.glob(f"{rank}-*.json")))

    def claim(self, rank: int) -> bool:
        """Whether this is the first process to train as that rank."""
        try:
            (self.folder / f"{rank}.claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def end(self, rank: int, ranks: int, problem: str | None = None) -> None:
        self._write(f"{rank}.end", json.dumps({"ranks": ranks, "problem": problem}).encode())

    def problem(self) -> str | None:
        return next((ending["problem"] for ending in self._endings() if ending["problem"]), None)

    def is_complete(self) -> bool:
        endings = self._endings()
        return any(ending["problem"] or ending["ranks"] == len(endings) for ending in endings)

    def members(self) -> list[Path]:
        return sorted(file for file in self.folder.iterdir() if file.suffix in ("", ".json"))

    def _endings(self) -> list[Document]:
        return [json.loads(file.read_bytes()) for file in self.folder.glob("*.end")]

    def _write(self, name: str, content: bytes) -> None:
        partial = self.folder / f"{name}.{os.getpid()}"
        partial.write_bytes(content)
        partial.replace(self.folder / name)


class Stored:
    """A finished record."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.header: Document = json.loads((folder / HEADER).read_bytes())
        self._archive = zipfile.ZipFile(folder / ARCHIVE)

    def check(self) -> None:
        if name := self._archive.testzip():
            raise zipfile.BadZipFile(f"{name} does not match its checksum")

    def step(self, rank: int, step: int) -> Document:
        return json.loads(self.read(f"{rank}-{step}.json"))

    def read(self, name: str) -> bytes:
        return self._archive.read(name)
