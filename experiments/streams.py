"""Standard output and error that may close, fill up or hang up without ending the work."""

import io
import os
import sys
from contextlib import suppress
from typing import Any

from lockstep.core.errors import UserError


class _Lossy(io.FileIO):
    """A file that drops what it cannot write, and remembers the failure."""

    failure: OSError | None = None

    def write(self, content: Any, /) -> int:
        try:
            return super().write(content) or len(content)  # a full pipe that does not block takes nothing
        except OSError as error:
            if self.failure is None and not isinstance(error, BrokenPipeError):
                with suppress(OSError):
                    os.write(2, f"Cannot write the output: {error.strerror}. The work goes on without it.\n".encode())
            self.failure = error
            return len(content)


def outlive_lost_output() -> None:
    """Replace stdout and stderr, so that no failed `print`, ours or a model's, can end a run."""
    for name, errors in (("stdout", "replace"), ("stderr", "backslashreplace")):
        stream = getattr(sys, name)
        if stream is None:  # it was closed at the start, and the next file that is opened would take its number
            setattr(sys, name, open(os.devnull, "w", errors=errors))  # noqa: PTH123, SIM115
        elif stream is getattr(sys, f"__{name}__"):
            buffer = io.BufferedWriter(_Lossy(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, errors, line_buffering=True))


def require_output() -> None:
    """Fail a command whose only result was printed, if that was lost. A closed pipe, as from `head`, is fine."""
    sys.stdout.flush()
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    if isinstance(raw, _Lossy) and raw.failure and not isinstance(raw.failure, BrokenPipeError):
        raise UserError(f"Cannot write the result: {raw.failure.strerror}. Make room, or send it elsewhere.")
