"""Many spirals MLPs: against a plain loop and JAX, and as the ensemble grows. And members too large to stack."""

import subprocess
import sys
import tempfile
import time
from itertools import pairwise

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.peers import spirals, spirals_jax
from benchmarks.timing import Contender, Ratio, on_one_thread, ours, per_step, race
from lockstep import Ensemble

_COMPILED = "ensemble.sampling=shared train.compile=true"


def compare(rounds: int) -> list[Ratio]:
    contenders = {
        "a bare PyTorch loop": on_one_thread(per_step(spirals.stepper(seed=0, lr=0.2), 6000)),
        # JAX gets the best of several block sizes, as we step in blocks too.
        "JAX": spirals_jax.fastest(members=1024, blocks=(64, 256, 1024), steps=100),
        "1,024 members": ours(f"{_COMPILED} ensemble.size=1024", 400),
        "Ensemble of 1,024": _in_a_users_loop(1024, 400),
        "10,240 members": ours(f"{_COMPILED} ensemble.size=10240", 60),
        "The default 16 members": ours("", 2000),
    }
    results = race("Spirals MLP, microseconds per member and step", contenders, rounds, unit=1e6)
    race("Peak MiB of the whole process", {f"{size:,} members": _peak_memory(size) for size in (1024, 10240)}, rounds=1)
    comparisons = [
        ("1,024 members", "a bare PyTorch loop"),
        ("1,024 members", "JAX"),
        ("Ensemble of 1,024", "1,024 members"),
        ("10,240 members", "1,024 members"),
        ("The default 16 members", "a bare PyTorch loop"),
    ]
    ratios = [Ratio.of(work, results, work, peer) for work, peer in comparisons]
    return [*ratios, large_members(rounds)]


def large_members(rounds: int, members: int = 16, steps: int = 20) -> Ratio:
    """Autoencoders for which vmap is slower than a loop, so that `Ensemble` must let them take turns."""
    images = torch.rand(128, 784)

    def make_model() -> nn.Module:
        layers = [nn.Linear(*sizes) for sizes in pairwise((784, 400, 20, 400, 784))]
        return nn.Sequential(layers[0], nn.ReLU(), *layers[1:3], nn.ReLU(), layers[3])

    def loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(model(batch), batch)

    def make_optimizer(model: nn.Module, member: int = 0) -> torch.optim.Optimizer:
        return torch.optim.Adam(model.parameters())

    models = [make_model() for _ in range(members)]
    optimizers = [make_optimizer(model) for model in models]

    def loop() -> None:
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            loss(model, images).backward()
            optimizer.step()

    ensemble = Ensemble(make_model, loss, make_optimizer, seeds=range(members))
    work, peer = f"Ensemble of {members} autoencoders", "a loop over the members"
    contenders = {peer: per_step(loop, steps), work: per_step(lambda: ensemble.step(images), steps)}
    results = race("MLPs of 784, 400, 20, 400 and 784 units, milliseconds per step", contenders, rounds, unit=1e3)
    return Ratio.of(work, results, work, peer)


def _in_a_users_loop(members: int, steps: int) -> Contender:
    """The command's model, data and optimizer through `lockstep.Ensemble`."""

    def measure() -> float:
        ensemble = Ensemble(
            lambda: nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)),
            lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
            lambda model, _: torch.optim.SGD(model.parameters(), lr=0.2),
            seeds=range(members),
            compile=True,
        )
        return per_step(lambda: ensemble.step((spirals.POINTS, spirals.LABELS)), steps)() / members

    return measure


def _peak_memory(members: int) -> Contender:
    def measure() -> float:
        peak = 0
        with tempfile.TemporaryDirectory() as folder:
            overrides = f"accelerator=cpu {_COMPILED} ensemble.size={members} train.max_steps=20 output_dir={folder}"
            command = [sys.executable, "-m", "experiments.train", *overrides.split()]
            process = psutil.Popen(command, stdout=subprocess.DEVNULL)
            while process.poll() is None:
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.005)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return peak / 2**20

    return measure
