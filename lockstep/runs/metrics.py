"""metrics.jsonl: one row a step, each step once."""

import json
from pathlib import Path

from lockstep.core.files import append, to_json, write_atomically


class Metrics:
    def __init__(self, path: Path, resumed_at: int) -> None:
        """Drop the rows after the checkpoint that the run resumes from, since those steps will be taken again."""
        self._path = path
        self._written = -1
        self._pending: dict[int, dict[str, float]] = {}
        kept = []
        for line in path.read_bytes().splitlines(keepends=True) if resumed_at and path.exists() else []:
            try:
                step = json.loads(line)["step"]
            except ValueError:  # a kill cut it short
                continue
            if step <= resumed_at:
                kept.append(line)
                self._written = step
        write_atomically(path, b"".join(kept))

    def add(self, step: int, values: dict[str, float]) -> None:
        if step > self._written:
            self._pending.setdefault(step, {}).update(values)

    def flush(self) -> None:
        """Write the rows so far. A row that is written takes no further values."""
        if self._pending:
            rows = self._pending
            self._pending = {}
            append(self._path, "".join(to_json({"step": step, **row}) for step, row in rows.items()))
            self._written = max(rows)
