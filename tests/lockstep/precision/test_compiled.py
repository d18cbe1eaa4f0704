"""Compiled for a CPU, torch's scaled matmul leaves autocast on. compiled_on_fake_cuda.py has the same for a GPU."""

from functools import partial

import pytest
import torch
from torch import nn

from lockstep.engines import compiling
from lockstep.precision import matmuls
from tests.library import CLASSES, PLAIN_SGD, precision, trained
from tests.support import MLP, distance, run, updates, weights

needs_public_matmul = pytest.mark.skipif(not matmuls.PUBLIC_MATMUL, reason="needs torch 2.14")


@pytest.fixture(autouse=True)
def fresh_compiler():
    """The faults that these tests look for change autocast's state for good, so it is put back."""
    torch.compiler.reset()
    with torch.autocast("cpu", enabled=False):
        yield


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
