"""Imports torch once, and forks for each `python ...` of the manual. A command then starts in a tenth of the time."""

import atexit
import gc
import importlib
import json
import os
import runpy
import shlex
import signal
import socket
import sys
import traceback
from pathlib import Path

PRELOADED = [
    "torch._dynamo",
    "torchvision",
    "pandas",
    "scipy.stats",
    "sklearn.datasets",
    "matplotlib.figure",
    "lockstep.experiments.cli",
    "lockstep.experiments.executors",
]
TRAINING_COMMANDS = ("train", "parity", "verdict", "sensitivity")


def serve(address):
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            try:
                _answer(connection)
            finally:
                os._exit(0)
        connection.close()


def _answer(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, received in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(received, number)
        os.close(received)
    arguments, folder, environment = json.loads(connection.makefile().readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout.reconfigure(line_buffering=True)
    connection.sendall(f"{os.getpid()}\n".encode())
    status = 0
    try:
        _interpret(_shortened(arguments))
    except SystemExit as ending:
        status = ending.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    connection.sendall(f"{status}\n".encode())


def _shortened(arguments):
    """A command that trains gets the block's `short` overrides, in place of its own values for those keys."""
    overrides = shlex.split(os.environ.get("MANUAL_SHORT", ""))
    if not {word.removeprefix("experiments.") for word in arguments[:2]} & set(TRAINING_COMMANDS):
        return arguments
    keys = {override.partition("=")[0] for override in overrides}
    return [word for word in arguments if word.partition("=")[0] not in keys] + overrides


def _interpret(arguments):
    sys.path[0] = str(Path.cwd())
    match arguments:
        case ["lockstep", *_]:
            sys.argv = arguments
            importlib.import_module("lockstep.experiments.cli").main()
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", program, *rest]:
            sys.argv = ["-c", *rest]
            exec(program, {"__name__": "__main__"})
        case ["-", *_]:
            sys.argv = arguments
            exec(sys.stdin.read(), {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    serve(sys.argv[1])
