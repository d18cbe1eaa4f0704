"""Steps that a worker takes under another interpreter, with software that cannot be imported beside our torch."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lockstep
from lockstep.core.batch import Batch
from lockstep.core.errors import RankFailed, UserError
from lockstep.core.world import ALONE, World
from lockstep.engines.engine import DELAYED_SCALES, Engine, Predict, one_member
from lockstep.engines.functional import FunctionalModel
from lockstep.modules.noise import StepSeeds
from lockstep.replicas.engine import LocalReplicas, loss_metrics
from lockstep.replicas.layout import Layout, is_sharded, shards_of
from lockstep.vendors.installation import unavailable
from lockstep.vendors.workers.serving import receive, send

_START = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; "
    "from lockstep.vendors.workers.serving import serve; serve()"
)
_OUTPUT_TAIL = 4000  # characters
_SECONDS_TO_END = 30  # torch alone can take ten to unload on a busy machine
_MIRRORED = ("weights/", "working/", "buffers/", DELAYED_SCALES)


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


class WorkerEngine(Engine):
    """`mirror` is the engine that would train this model here. It takes no step: it gets the weights, and predicts.

    `rate` gives the learning rate after a number of updates, and `layout` is None without replicas. What the vendor's
    optimizer remembers is in the state under the vendor's own names, rank by rank.
    """

    def __init__(
        self,
        worker: Worker,
        mirror: Engine,
        model: FunctionalModel,
        rate: Callable[[int], float],
        seeds: StepSeeds,
        layout: Layout | None,
        world: World,
    ) -> None:
        self._worker = worker
        self._mirror = mirror
        self._model = model
        self._rate = rate
        self._seeds = seeds
        self._replicas = LocalReplicas(layout or Layout(), ALONE)
        self._laid_out = bool(layout)
        self._world = world
        self._prefix = f"vendor/{world.rank}of{world.size}/"
        self._updates = 0
        self._diverged_at = 0
        self._stale = False

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        lr = torch.tensor(self._rate(self._updates))
        if self._diverged_at:
            return one_member({"train/loss": torch.tensor(torch.nan), "train/lr": lr})
        self._seeds.enter(step)
        inputs, targets = batch.member(0)
        micro_batches = batch.shard.micro_batches(self._model.settings.micro_batch)
        reply = self._worker.call(
            "step",
            inputs=inputs,
            targets=targets,
            micro_batches=[(samples.start, samples.stop, share) for samples, share in micro_batches],
            lr=float(lr),
            seed=torch.initial_seed(),
        )
        losses = self._world.sum(reply["losses"])
        self._stale = True
        if losses.isfinite().all():
            self._updates += len(losses)
        else:
            self._diverged_at = step
        return one_member(self._metrics(losses, reply["gradients"]) | {"train/lr": lr}) if observe else {}

    def _metrics(self, losses: Tensor, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """From losses [iterations, replicas] and gradients [replicas, ...], each a mean over micro-batches."""
        replicas = self._replicas
        layout = self._replicas.layout
        returned = replicas.returned(losses[:, None]).T
        metrics = loss_metrics(returned) if self._laid_out else {"train/loss": returned.mean()}
        for name, sums in replicas.group_sums(gradients).items():
            whole = sums if is_sharded(layout, name) else sums[0]
            metrics[f"gradient/{name}"] = whole * (layout.accumulate / replicas.divisor)
        return metrics

    def _current(self) -> Engine:
        """The mirror, with the worker's weights. A rank gives only those of which it holds the master copy."""
        if self._stale:
            replies = self._world.gather(self._worker.call("read"))
            tensors = {name: tensor for reply in reversed(replies) for name, tensor in reply["tensors"].items()}
            rows = [self._row(tensors, replica) for replica in range(self._replicas.count)]
            state = {
                name: torch.stack([row[name] for row in rows]) if self._laid_out else rows[0][name] for name in rows[0]
            }
            if scales := replies[0]["scales"]:
                state[DELAYED_SCALES] = torch.stack([scales[layer] for layer in self._model.network.layers])
            self._mirror.load(one_member(state))
            self._stale = False
        return self._mirror

    def _row(self, tensors: dict[str, Tensor], replica: int) -> dict[str, Tensor]:
        layout = self._replicas.layout
        shards = {n: t[shards_of(layout, n)[replica]] for n, t in tensors.items() if is_sharded(layout, n)}
        return self._model.start(tensors | shards).named()

    def predictor(self) -> Predict:
        return self._current().predictor()

    def diverged_at(self) -> Tensor:
        return torch.tensor([self._diverged_at])

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        return "the worker's loss is not finite"

    def weights(self) -> dict[str, Tensor]:
        return self._current().weights()

    def state(self) -> dict[str, Tensor]:
        mirrored = self._current().state()
        state = {name: tensor for name, tensor in mirrored.items() if name.startswith(_MIRRORED)}
        state |= {name: torch.full_like(mirrored[name], self._updates) for name in ("steps", "updates")}
        for memory in self._world.gather({self._prefix + n: t for n, t in self._worker.call("memory").items()}):
            state |= one_member(memory)
        return state

    def load(self, state: dict[str, Tensor]) -> None:
        self._mirror.load(self._mirror.state() | state)
        self._updates = int(state["updates"].max())
        self._diverged_at = 0
        self._stale = False
        memory = {name.removeprefix(self._prefix): t[0] for name, t in state.items() if name.startswith(self._prefix)}
        self._worker.call("load", weights=plain_weights(self._mirror), memory=memory)


def plain_weights(engine: Engine) -> dict[str, Tensor]:
    return {name: tensor[0] for name, tensor in engine.weights().items()}
