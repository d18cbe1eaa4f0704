"""Real ranks under torchrun that serve many tests, since starting them takes longer than most tests do."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path

from lockstep.core.world import ALONE
from lockstep.experiments.running import ranks
from tests.support import ROOT
from tests.warm import COLD_PYTHON, warm_python

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
_pools = {}


def lead(count, function, *arguments):
    """Call `function` on the first of `count` ranks. The others follow it, as they follow a command."""
    if count == 1:
        return function(*arguments)
    if count not in _pools:
        _pools[count] = _start(count)
    process, connection = _pools[count]
    try:
        _send(connection, (Path.cwd(), function, arguments))
        assert connection.poll(300), "the ranks hang"
        failure, result = pickle.loads(connection.recv_bytes())
        assert not failure, failure
    except BaseException:
        del _pools[count]
        process.terminate()
        raise
    return result


def on_each(count, function, *arguments):
    """What `function(world, *arguments)` gives on each rank."""
    return (
        [function(ALONE, *arguments)]
        if count == 1
        else lead(count, ranks.run_on_all_ranks, _gathered, (function, arguments))
    )


def _send(connection, message):
    """`connection.send` would pass tensors as shared memory."""
    connection.send_bytes(pickle.dumps(message))


def _gathered(world, call):
    return world.gather(call[0](world, *call[1]))


def _start(count):
    python = COLD_PYTHON if count == 2 else warm_python()  # forks would all order a set alike, which real ranks do not
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
        torchrun = [python, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *LOOPBACK]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen([*torchrun, "-m", "tests.ranks", listener.address], env=environment)
        listener._listener._socket.settimeout(120)
        connection = listener.accept()
    atexit.register(lambda: connection.close() or process.wait(60))
    return process, connection


def _enter(_world, folder):
    os.chdir(folder)


def _serve():
    from tests.ranks import _enter  # by the name under which the other ranks can find it

    with Client(sys.argv[1]) as connection:
        while True:
            try:
                folder, function, arguments = pickle.loads(connection.recv_bytes())
            except EOFError:
                return
            try:
                ranks.run_on_all_ranks(_enter, folder)
                _send(connection, (None, function(*arguments)))
            except Exception:
                _send(connection, (traceback.format_exc(), None))
                raise


if __name__ == "__main__":
    ranks.lead_or_follow(_serve)
