"""Compiled quantised matmuls leave autocast on, and give torch's scaled matmul what an eager pass gives it."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep.engines import compiling
from lockstep.precision import matmuls
from lockstep.precision.arithmetic import Arithmetic
from lockstep.precision.functions import QuantizedMatmul
from lockstep.precision.recipes import RECIPES
from lockstep.precision.stochastic import rounding_seed
from tests.library import CLASSES, PLAIN_SGD, precision, trained
from tests.lockstep.precision.layer import operands
from tests.support import MLP, distance, run, updates, weights

NO_CPU_KERNEL = ("fp8_blockwise", "mxfp8")
needs_public_matmul = pytest.mark.skipif(not matmuls.PUBLIC_MATMUL, reason="needs torch 2.14")


@pytest.fixture(autouse=True)
def fresh_compiler():
    """The faults that these tests look for change autocast's state for good, so it is put back."""
    torch.compiler.reset()
    with torch.autocast("cpu", enabled=False):
        yield


@pytest.fixture
def kernel_calls():
    """Stands in for the kernel under `F.scaled_mm`. Gives the layouts and the bytes of each call's tensors."""
    calls = []

    def kernel(a, b, scales_a, kind_a, swizzle_a, scales_b, kind_b, swizzle_b, bias, dtype, *_):
        matmuls.check_cuda_rules(a, b)
        tensors = [(t.shape, t.stride(), t.float().tolist()) for t in (a, b, *scales_a, *scales_b)]
        calls.append((tensors, kind_a, swizzle_a, kind_b, swizzle_b))
        return (a.float() @ b.float()).to(dtype)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that it replaces a kernel
            library.impl("_scaled_mm_v2", kernel, "CPU")
        yield calls


def layer(name, backend):
    key = rounding_seed(0, torch.device("cpu"))
    return partial(QuantizedMatmul.apply, Arithmetic(RECIPES[name], backend), None, torch.ones(3), key, None)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "emulated") for name in ("fp8", "mxfp8", "nvfp4")),
        ("fp8", "torch"),
        *(pytest.param(name, "torch", marks=needs_public_matmul) for name in ("fp8_rowwise", *NO_CPU_KERNEL)),
    ],
)
@pytest.mark.slow
def test_autocast_is_still_on_after_a_traced_layer(name, backend, request):
    if backend == "torch" and name in NO_CPU_KERNEL:
        request.getfixturevalue("kernel_calls")
    x, w = (torch.randn(16, 16, requires_grad=True) for _ in range(2))
    matmul = layer(name, backend)

    def block(x):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(matmul(x, w), w)

    assert torch.compile(block, backend="eager", fullgraph=True)(x).dtype == torch.bfloat16


class Block(nn.Module):
    """Its second layer gets fp32, and so learns only from autocast that it is to work in bf16."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.second = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.second(self.first(x).float().tanh())


@pytest.mark.slow
@pytest.mark.parametrize("level", [None, "O3"])
def test_blocks_that_are_compiled_one_by_one_keep_bf16_around_their_matmuls(level, monkeypatch):
    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(128, 16), Block(), Block(), Block(), nn.Linear(16, CLASSES))

    monkeypatch.setattr(compiling, "compiled", lambda f, **_: torch.compile(f, dynamic=False, backend="eager"))
    monkeypatch.setattr(compiling, "KEEPS_CASTS", True)
    chosen = precision("fp8", around="bf16", level=level, include=("*.first", "*.second"))
    build = partial(trained, model, PLAIN_SGD, precision=chosen, backend="torch")
    fast, eager = (updates(build(compile=choice), 2) for choice in (True, False))  # the last step logs, eagerly
    assert distance(fast, eager) < 1e-6


@pytest.mark.slow
@needs_public_matmul
def test_a_compiled_training_with_bf16_around_torchs_fp8_matmul_runs_as_the_eager_one(monkeypatch):
    """Inductor calls the older `torch._scaled_mm`, whose operands must follow CUDA's rules too."""
    from torch._inductor.kernel.mm import aten__fp8_mm

    calls = []

    def checked(a, b, *scales, **options):
        matmuls.check_cuda_rules(a, b)
        calls.append(options["out_dtype"])
        return torch._scaled_mm(a, b, *scales, **options)

    monkeypatch.setattr(f"torch._inductor.select_algorithm.extern_kernels.{aten__fp8_mm.name}", checked)
    job = f"{MLP} precision=fp8 precision.around=bf16 precision.backend=torch precision.include=[head] optimizer=sgd"
    run(f"{job} train.max_steps=0", "start")
    for choice in ("true", "false"):
        assert run(f"{job} train.max_steps=2 train.compile={choice}", choice)["compiled"] == (choice == "true")
    start = weights("start")
    fast, eager = ({name: t - start[name] for name, t in weights(of).items()} for of in ("true", "false"))
    assert distance(fast, eager) < 1e-5
    assert set(calls) == {torch.bfloat16}


@pytest.mark.slow
@needs_public_matmul
def test_inductor_gives_the_blockwise_kernel_the_operands_and_scales_of_an_eager_pass(kernel_calls):
    """Of the three inner dimensions, one is a single block and two are several."""
    x, w, g = operands(0, sizes=(5, 256, 130))
    matmul = layer("fp8_blockwise", "torch")

    def calls_of(function):
        kernel_calls.clear()
        function(x.clone().requires_grad_(), w.clone().requires_grad_()).backward(g)
        return sorted(kernel_calls)

    eager = calls_of(matmul)
    assert len(eager) == 3
    assert calls_of(compiling.compiled(lambda x, w: matmul(x, w))) == eager
