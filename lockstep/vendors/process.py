"""A worker under another interpreter, seen from this one."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lockstep
from lockstep.core.errors import RankFailed, UserError
from lockstep.vendors.installation import unavailable
from lockstep.vendors.workers.serving import receive, send

_START = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; "
    "from lockstep.vendors.workers.serving import serve; serve()"
)
_OUTPUT_TAIL = 4000  # characters
_SECONDS_TO_END = 30  # torch alone can take ten to unload on a busy machine


class Worker:
    """A vendor's Python in a subprocess, which ends when this object is collected or this process exits."""

    def __init__(self, vendor: str, python: str, environment: Mapping[str, str]) -> None:
        """`environment` is added to this process's."""
        self._vendor = vendor
        self._python = python
        self._greeted = False
        folder = tempfile.TemporaryDirectory(prefix="lockstep-worker-")
        self._output = Path(folder.name, "output")
        # A link, because the package may lie among others, such as torch, of which the worker needs its own.
        Path(folder.name, "lockstep").symlink_to(Path(lockstep.__file__).parent)
        ours, theirs = socket.socketpair()
        with theirs, self._output.open("wb") as output:
            try:
                self._process = subprocess.Popen(
                    [Path(python).expanduser(), "-u", "-c", _START, folder.name, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, **environment},
                )
            except OSError as error:
                ours.close()
                folder.cleanup()
                raise unavailable(vendor, f"accelerator.python={python} does not start ({error.strerror})") from error
        self._connection = Connection(os.dup(ours.fileno()))
        threading.Thread(target=_hang_up_after, args=(self._process, ours), daemon=True).start()
        self.close = weakref.finalize(self, _end, self._process, ours, folder)
        self.versions: dict[str, str] = self.call("greet", vendor=vendor, paths=_own_code())
        self._greeted = True

    def call(self, method: str, **arguments: Any) -> Any:
        try:
            send(self._connection, {"method": method, "arguments": arguments})
            reply = receive(self._connection)
        except (EOFError, OSError):
            raise self._exit_error() from None
        if "mistake" in reply:
            raise UserError(reply["mistake"])
        if "failure" in reply:
            raise RankFailed(f"The {self._vendor} worker failed.\n{reply['failure']}")
        return reply["result"]

    def _exit_error(self) -> Exception:
        status = self._process.wait()
        said = self._output.read_text(errors="replace")[-_OUTPUT_TAIL:].strip()
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        if self._greeted:
            return RankFailed(f"The {self._vendor} worker {ending}.\n{said or 'It said nothing.'}")
        return unavailable(self._vendor, f"{self._python} {ending}: {(said.splitlines() or ['it said nothing'])[-1]}")


def _own_code() -> list[str]:
    """Where a user's modules may be: this interpreter's path, without what belongs to the interpreter."""
    folders = (Path(entry).resolve() for entry in sys.path)
    homes = [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]
    return [
        str(f) for f in folders if f.name != "site-packages" and not any(f.is_relative_to(h / "lib") for h in homes)
    ]


def _hang_up_after(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    """Close the connection once the worker exits. A child of it could keep it open, and a call waiting."""
    process.wait()
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _end(process: subprocess.Popen[bytes], connection: socket.socket, folder: tempfile.TemporaryDirectory[str]) -> None:
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    try:
        process.wait(_SECONDS_TO_END)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    folder.cleanup()
