import sys
from pathlib import Path

import pytest

from benchmarks.faults.forking import forked_scripts


@pytest.fixture
def forked():
    with forked_scripts():
        yield


@pytest.fixture(scope="session")
def script():
    """Writes a script with some of its text replaced, and gives the command that runs it."""

    def write(text, *edits, name="train.py"):
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        Path(name).write_text(text)
        return [sys.executable, name]

    return write
