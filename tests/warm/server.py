"""Imports the libraries once, and forks for each client, until its input is closed."""

import atexit
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import psutil

PRELOADED = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.launcher",
    "torchvision",
    "pandas",
    "scipy.stats",
    "sklearn.datasets",
    "matplotlib.figure",
    "hydra",
    "pydantic.main",
    "jinja2",
]


def serve(address):
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            try:
                listener.close()
                _supervise(connection)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        connection.close()
    os._exit(0)


def _supervise(connection):
    """Run the client's program in another fork, and tell the client how that ended. Kill it if the client dies."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    received = socket.recv_fds(connection, 1, 250)[1]
    with connection.makefile() as request:
        descriptors, folder, environment, umask, flags, arguments = json.loads(request.readline())
    if (process := os.fork()) == 0:
        connection.close()
        _inherit(dict(zip(descriptors, received, strict=True)), folder, environment, umask)
        os._exit(_run(flags, arguments))
    for descriptor in received:
        os.close(descriptor)
    threading.Thread(target=_kill_after, args=(connection,)).start()
    with suppress(OSError):
        connection.sendall(b"%d\n" % process)
    status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    with suppress(OSError):
        connection.sendall(b"%d\n" % status)


def _kill_after(connection):
    with suppress(OSError):
        connection.recv(1)
    for process in reversed(psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            process.kill()


def _inherit(descriptors, folder, environment, umask):
    os.setsid()
    copies = {own: fcntl.fcntl(each, fcntl.F_DUPFD, max(descriptors) + 1) for own, each in descriptors.items()}
    for each in descriptors.values():
        os.close(each)
    for own, copy in copies.items():
        os.dup2(copy, own)
        os.close(copy)
    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()


def _run(flags, arguments):
    """Do as the interpreter would, but for taking its modules apart at the end. Gives the exit status."""
    status = 0
    try:
        _interpret(flags, arguments)
    except SystemExit as ending:
        status = ending.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    return status


def _interpret(flags, arguments):
    sys.modules["__main__"] = main = ModuleType("__main__")
    sys.path[:0] = [str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
    importlib.invalidate_caches()
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    if "-P" not in flags:
        first = {"-m": Path.cwd(), "-c": "", "-": ""}.get(arguments[0], Path(arguments[0]).resolve().parent)
        sys.path.insert(0, str(first))
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = ["-m", *rest]
            runpy._run_module_as_main(module)
        case ["-c", program, *rest]:
            sys.argv = ["-c", *rest]
            exec(program, vars(main))
        case ["-", *_]:
            sys.argv = arguments
            exec(sys.stdin.read(), vars(main))
        case [script, *_]:
            sys.argv = arguments
            main.__file__ = str(Path(script).absolute())
            exec(compile(Path(script).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    sys.executable = sys.argv[2]
    serve(sys.argv[1])
