"""What the page of a script's run shows."""

from collections import deque
from pathlib import Path
from typing import Any

from lockstep.runs.folder import RunFolder

_LAST_LINES = 40


def contents(folder: Path) -> dict[str, Any]:
    run = RunFolder(folder)
    last: deque[str] = deque(maxlen=_LAST_LINES)
    if (log := folder / "output.log").is_file():
        with log.open(errors="replace") as lines:
            last.extend(line.rstrip()[:300] for line in lines if line.strip())
    return {
        "config": run.config(),
        "config_text": (folder / "config.yaml").read_text(encoding="utf-8-sig").partition("\n")[2],
        "summary": run.current_summary(),
        "output": "\n".join(last),
    }
