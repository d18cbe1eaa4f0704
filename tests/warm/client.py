"""Has the server run its arguments, and ends as that run does. What a fork cannot imitate goes to a real Python."""

import json
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

address, *words = sys.argv[1:]
arguments, flags = list(words), []
while arguments and arguments[0] in ("-u", "-B", "-P"):
    flags.append(arguments.pop(0))
has_other_flags = not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-", "-c", "-m"))
if has_other_flags or os.environ.get("OMP_NUM_THREADS") != "1" or "PYTHONIOENCODING" in os.environ:
    os.execv(sys.executable, [sys.executable, *words])

signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
descriptors = [int(link.name) for link in list(Path("/proc/self/fd").iterdir()) if link.exists()]
connection = socket.socket(socket.AF_UNIX)
connection.connect(address)
socket.send_fds(connection, [b"\n"], descriptors)
request = [descriptors, str(Path.cwd()), dict(os.environ), os.umask(0o077), flags, arguments]
connection.sendall(json.dumps(request).encode() + b"\n")
replies = connection.makefile()
process = int(replies.readline())
Path(address).with_name(f"{os.getpid()}.pid").write_text(str(process))


def forward(number, _frame):
    with suppress(ProcessLookupError):
        os.kill(process, number)


for number in FORWARDED:
    signal.signal(number, forward)
signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
status = int(replies.readline())
if status < 0:
    with suppress(OSError):  # SIGKILL has no handler
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
