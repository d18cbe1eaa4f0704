"""Steps that are compiled for a GPU, built and interpreted. test_fake_cuda.py runs these in a process of their own."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

from lockstep.core.torch_private import grouped_linear
from lockstep.engines.compiling import compile_full_batches
from lockstep.engines.sharded.engine import without_saved_weights
from lockstep.modules.calling import Signature
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.policy import precision_named
from lockstep.precision.storage import LEVELS
from lockstep.precision.wrapper import PrecisionWrapper
from tests import fake_cuda, fake_triton
from tests.library import CLASSES, PLAIN_SGD, PRECISIONS, trained
from tests.lockstep.engines import memory_traffic
from tests.support import distance, snapshot

CUDA = fake_cuda.DEVICE
E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
WIDTH = 128  # that of a sample
# An H100's own matmuls, and the type of the gradient in them.
REAL = {
    "fp8": ("TensorWise", E5M2),
    "fp8_current": ("TensorWise", E5M2),
    "fp8_rowwise": ("RowWise", E4M3),
    "fp8_blockwise": ("BlockWise1x128", E4M3),
}


class Plain(nn.Module):
    """The gain makes `first` compute its input's gradient. Only autocast tells the head to work in 16 bits."""

    def __init__(self, hidden=32):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.first = nn.Linear(WIDTH, hidden, bias=False)
        self.head = nn.Linear(hidden, CLASSES, bias=False)

    def forward(self, x):
        return self.head(self.layer(x.flatten(1) * self.gain).to(self.gain.dtype))

    def layer(self, x):
        return self.first(x)


class Grouped(Plain):
    """Two experts in a grouped matmul, as those of `model=gpt` and of transformers are."""

    def __init__(self):
        super().__init__(hidden=32)
        del self.first
        self.first = nn.Parameter(torch.randn(2, 32, WIDTH) / 8)

    def layer(self, x):
        return grouped_linear(x, self.first, (torch.arange(1, 3, device=x.device) * 17).clamp(max=len(x)))


class Batched(Grouped):
    """Every token goes to both experts, which leaves the compiler one graph."""

    def layer(self, x):
        return (x @ self.first.mT).float().sum(0)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A trace that is abandoned may leave autocast off for good, so its state is put back."""
    fake_triton.reset()
    with torch.autocast("cuda", enabled=False):
        yield


def named(name, **changes):
    return replace(precision_named(name, CUDA), exclude=("head",), **changes)


def step(model, members, precision, compile, **options):
    """Padding is more to compile, so by default there is little."""
    options = {"batch_size": 32, "precision": precision, "device": CUDA, "compile": compile} | options
    built = trained(model, PLAIN_SGD, members, **options)
    before, batch = snapshot(built.engine.weights()), built.loader.batch(1)
    fake_cuda.matmuls.clear()
    fake_triton.launches.clear()
    built.engine.step(batch, 1)
    assert bool(fake_triton.launches) == compile
    return list(fake_cuda.matmuls), {name: (w - before[name]).cpu() for name, w in built.engine.weights().items()}


def values(matmul):
    return [each.float().nan_to_num().flatten().tolist() for each in (matmul.left, matmul.right, *matmul.scales)]


def compiled_matmuls(model, precision, members=1, **options):
    """They must be those of an eager step, whose casts are the CPU's own, and with the same codes and scales."""
    (ours, update), (eager, expected) = (step(model, members, precision, mode, **options) for mode in (True, False))
    assert Counter(each.types for each in ours) == Counter(each.types for each in eager)
    if precision.recipe:
        differing = [each.types for each in ours if values(each) not in map(values, eager)]
        assert not differing
    assert distance(update, expected) < 1e-5
    return ours


def scaled(matmuls):
    return Counter(each.types for each in matmuls if each.scales)


def three(kind, gradient, dtype=BF16):
    return Counter([(kind, E4M3, E4M3, dtype), *2 * [(kind, gradient, E4M3, dtype)]])


def check_the_head(matmuls, precision):
    dtype = precision.half.dtype if precision.half else torch.float32
    of_the_head = [each.types for each in matmuls if CLASSES in (*each.left.shape[-2:], each.right.shape[-1])]
    assert of_the_head == 3 * [("plain", dtype, dtype, dtype)]


@pytest.mark.parametrize("name", PRECISIONS)
def test_a_plain_model(name):
    matmuls = compiled_matmuls(Plain, named(name), batch_size=9 if name in REAL else 32)
    check_the_head(matmuls, named(name))
    assert scaled(matmuls) == (three(*REAL[name]) if name in REAL else {})
    assert len(matmuls) == (8 if name.startswith("nvfp4") else 6)  # two are Hadamard transforms
    assert not any(each.fast for each in matmuls)


@pytest.mark.parametrize("name", PRECISIONS)
def test_a_stack(name):
    matmuls = compiled_matmuls(Plain, named(name), members=2)
    check_the_head(matmuls, named(name))
    assert len(matmuls) == (8 if name.startswith("nvfp4") else 6)  # each for both members


@pytest.mark.parametrize("name", PRECISIONS)
def test_experts(name):
    matmuls = compiled_matmuls(Grouped, named(name))
    check_the_head(matmuls, named(name))
    assert scaled(matmuls) == (three(*REAL[name]) + three(*REAL[name]) if name in REAL else {})


def test_experts_in_one_graph():
    assert scaled(compiled_matmuls(Batched, named("fp8_rowwise"))) == {("RowWise", E4M3, E4M3, BF16): 6}


def test_experts_in_the_grouped_kernel():
    assert scaled(compiled_matmuls(Grouped, named("fp8_rowwise", grouped_kernel=True))) == three("grouped", E4M3)


def test_mxfp8_on_a_b200(monkeypatch):
    monkeypatch.setattr(fake_cuda.machine, "capability", (10, 0))
    assert scaled(compiled_matmuls(Plain, named("mxfp8"), batch_size=9)) == three("BlockWise1x32", E4M3)
    assert any(chip == 100 for chip, *_ in fake_triton.binaries)


def test_weights_and_an_update_in_fp8_with_fast_accumulation():
    matmuls = compiled_matmuls(Plain, named("fp8", level=LEVELS["O3"], accumulator="h100_fast"), backend="torch")
    assert scaled(matmuls) == three(*REAL["fp8"])
    assert [each.fast for each in matmuls if each.scales] == [True, False, False]


@pytest.mark.parametrize("name", ["fp8_current", "fp8_blockwise"])
def test_a_block_whose_weights_are_divided_repeats_no_matmul(name, monkeypatch):
    """The first layer's result is four times its input, so the compiler would rather compute it again than save it."""
    monkeypatch.setattr(fake_cuda.machine, "computes", False)
    block = nn.Sequential(nn.Linear(128, 512, bias=False), nn.ReLU()).to(CUDA)
    network = PrecisionWrapper(block, Signature(), precision_named(name, CUDA), CUDA)
    compile_full_batches(network, 1024, units=[block])
    fake_cuda.matmuls.clear()
    with without_saved_weights():
        y = network(
            torch.empty(1024, 128, device=CUDA), QuantizerInputs(network.new_history().scales, network.probe(0))
        )
    y.backward(torch.empty_like(y))
    assert len(fake_cuda.matmuls) == 2


def test_an_mlp_block_touches_no_more_memory_than_torchaos():
    assert 0 < memory_traffic.touched("trainer") <= memory_traffic.touched("torchao")
