"""Two nodes in namespaces of their own, joined by one cable to each other and to nothing else.

Each has its own name, which its /etc/hosts points at loopback as Debian's does, and its own disk in `local/`.
"""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support import ROOT

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples
_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class Node:
    def __init__(self, number, cleanup):
        self.number = number
        self.name = f"node{number}"
        self._cleanup = cleanup
        self._log = Path(f"{self.name}.log")
        self._path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
        if not all(shutil.which(tool, path=self._path) for tool in ("unshare", "nsenter", "ip")):
            pytest.skip("needs Linux with util-linux and iproute2")
        # The namespaces last until this shell's input closes, as it does however the test ends.
        hold = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready; read line"]
        holder = cleanup.enter_context(subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not holder.stdout.readline():
            pytest.skip("may not make namespaces")
        self.pid = holder.pid

    def set_up(self):
        other = 1 - self.number
        hosts = f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n{ADDRESSES[other]} node{other}\n"
        Path(f"{self.name}.hosts").write_text(hosts)
        for folder in ("local", f"{self.name}.disk"):
            Path(folder).mkdir(exist_ok=True)
        self.run(f"hostname {self.name}")
        self.run(f"mount --bind {self.name}.hosts /etc/hosts")
        self.run(f"mount --bind {self.name}.disk local")
        self.run(f"ip address add {ADDRESSES[self.number]}/24 dev cable")
        self.run("ip link set lo up")
        self.run("ip link set cable up")

    def _inside(self, command):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={Path.cwd()}", f"PATH={self._path}", *command.split()]

    def run(self, command):
        subprocess.run(self._inside(command), check=True)

    def start(self, command, **environment):
        """In a namespace of processes too, so that `power_off` ends all that the command has started."""
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                self._inside(f"unshare --pid --fork --kill-child --mount-proc {command}"),
                env=os.environ | _ENVIRONMENT | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._cleanup.callback(self.power_off)

    def power_off(self):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()


@contextmanager
def two_nodes():
    with ExitStack() as cleanup:
        first, second = Node(0, cleanup), Node(1, cleanup)
        try:
            first.run(f"ip link add cable type veth peer name cable netns {second.pid}")
        except subprocess.CalledProcessError:
            pytest.skip("may not make a veth pair")
        first.set_up()
        second.set_up()
        yield first, second
