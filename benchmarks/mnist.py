"""LeNet with LAMB on MNIST: against a plain script, and emulated fp16 against fp32."""

from benchmarks.peers import lenet
from benchmarks.timing import ours, per_step, race
from experiments.builders.datasets import build_data
from experiments.composition import compose, resolved
from experiments.validation import validate

_STEPS = 300


def compare(rounds: int) -> None:
    images, labels = build_data(validate(resolved(compose(["model=lenet"]))).data).train
    contenders = {
        "usual script": per_step(lenet.stepper(lenet.loader_batches(images, labels), channels_last=False), _STEPS),
        "tuned script": per_step(lenet.stepper(lenet.tensor_batches(images, labels), channels_last=True), _STEPS),
        "fp32": ours("model=lenet", _STEPS),
        "fp16_o2": ours("experiment=mnist_lamb", _STEPS),
    }
    ratios = [("usual script", "fp32"), ("tuned script", "fp32"), ("fp16_o2", "fp32")]
    race("LeNet with LAMB on MNIST, milliseconds per step of 64 images", contenders, ratios, rounds, unit=1e3)
