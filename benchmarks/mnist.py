"""LeNet with LAMB on MNIST: against the usual script and Lightning, and emulated fp16 against fp32."""

from statistics import median

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers import lenet, lightning_lenet
from benchmarks.timing import Ratio, ours, per_step, race
from lockstep.experiments.builders.datasets import build_data
from lockstep.experiments.config.composition import compose, resolved
from lockstep.experiments.config.validation import validate
from lockstep.report.console import console

_STEPS = 150
_LOADERS = {"": 0, ", with a worker": 1}  # the peers get whichever is faster


def compare(rounds: int) -> list[Ratio]:
    images, labels = build_data(validate(resolved(compose(["model=lenet"])))).train.take(torch.arange(60_000))
    scripts, trainers = {}, {}
    for name, workers in _LOADERS.items():
        loader = lenet.loader(images, labels, workers)
        scripts[f"the usual script{name}"] = per_step(lenet.stepper(lenet.endless(loader), False), _STEPS)
        trainers[f"Lightning{name}"] = lightning_lenet.timer(lenet.loader(images, labels, workers), _STEPS)
    contenders = scripts | trainers
    contenders["a tuned script"] = per_step(lenet.stepper(lenet.tensor_batches(images, labels), True), _STEPS)
    contenders |= {"fp32": ours("model=lenet", 2 * _STEPS), "fp16_o2": ours("experiment=mnist_lamb", 2 * _STEPS)}
    results = race("LeNet with LAMB on MNIST, milliseconds per step of 64 images", contenders, rounds, unit=1e3)
    _print_share_of_peak(median(results["fp32"]) / 1e3)
    return [
        Ratio.of("MNIST with LAMB", results, "fp32", *scripts),
        Ratio.of("MNIST with LAMB", results, "fp32", *trainers),
        Ratio.of("MNIST with LAMB", results, "fp32", "a tuned script"),
        Ratio.of("MNIST in emulated fp16", results, "fp16_o2", "fp32"),
    ]


def _print_share_of_peak(seconds: float) -> None:
    with FlopCounterMode(display=False) as counter:
        lenet.model()(torch.randn(64, 1, 28, 28)).sum().backward()
    matrix, rate = torch.randn(2048, 2048), counter.get_total_flops() / seconds
    peak = 2 * 2048**3 / min(per_step(lambda: matrix @ matrix, 1)() for _ in range(5))
    console.print(f"fp32 runs at {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of a large matmul's {peak / 1e9:.0f}.")
