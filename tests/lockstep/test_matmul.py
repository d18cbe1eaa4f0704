"""fp32 matmuls through oneDNN. Which of them got there is read from oneDNN's own log."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lockstep.core import matmul
from lockstep.core.matmul import fast_fp32_matmuls, prefers_onednn
from tests.support import MLP, distance, run, same_bits, weights

on_onednn = pytest.mark.skipif(not prefers_onednn(), reason="this CPU keeps torch's default")
WIDE = f"{MLP} model.hidden=[512,512] train.batch_size=20 train.epochs=2"
FP32 = 1e-6  # five times the error of these sums in fp32, and a thousandth of that of operands in bf16


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


A, B = values(130, 96), values(96, 101)
STACKED_A, STACKED_B = values(3, 50, 40), values(3, 40, 37)
LARGE = {
    "mm": (torch.mm, A, B),
    "transposed": (torch.mm, A.T.contiguous().T, B.T.contiguous().T),
    "sliced": (torch.mm, values(130, 200)[:, 3:99], values(96, 202)[:, ::2]),
    "out": (lambda a, b: torch.mm(a, b, out=a.new_empty(0)), A, B),
    "bias": (torch.addmm, values(101), A, B),
    "scaled": (partial(torch.addmm, beta=3.4, alpha=-0.7), values(130, 101), A, B),
    "ignored": (partial(torch.addmm, beta=0), torch.full((130, 101), torch.nan), A, B),
    "bmm": (torch.bmm, STACKED_A, STACKED_B),
    "expanded": (torch.bmm, STACKED_A[0].expand(3, -1, -1), STACKED_B),
    "baddbmm": (partial(torch.baddbmm, beta=3.4, alpha=-0.7), values(3, 1, 37), STACKED_A, STACKED_B),
    "vmapped": (torch.vmap(torch.mm), STACKED_A, STACKED_B),
}


@pytest.fixture
def onednn_matmuls(capfd):
    def count(function, *arguments):
        capfd.readouterr()
        with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
            function(*arguments)
        return capfd.readouterr().out.count("exec,cpu,matmul")

    return count


@pytest.mark.parametrize("case", LARGE)
def test_a_large_matmul_has_the_accuracy_of_fp32(case, onednn_matmuls):
    function, *operands = LARGE[case]
    with fast_fp32_matmuls():
        assert distance(function(*operands), function(*(each.double() for each in operands))) < FP32
        assert onednn_matmuls(function, *operands) == prefers_onednn()


@pytest.mark.parametrize(
    ("left", "right"), [(A[:20], B), (values(1, 1100), values(1100, 1100)), (values(99, 20, 20), values(99, 20, 20))]
)
def test_small_and_thin_matrices_stay_with_the_default(left, right, onednn_matmuls):
    with fast_fp32_matmuls():
        assert onednn_matmuls(torch.matmul, left, right) == 0


@on_onednn
def test_the_choice_is_undone_by_the_outermost_scope_even_after_an_error(onednn_matmuls):
    before = torch.backends.mkldnn.matmul.fp32_precision
    with pytest.raises(RuntimeError, match="cannot be multiplied"), fast_fp32_matmuls():  # noqa: PT012
        with fast_fp32_matmuls():
            pass
        assert onednn_matmuls(torch.mm, A, B) == 1
        assert torch.backends.mkldnn.matmul.fp32_precision == before
        torch.mm(A, A)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
    assert onednn_matmuls(torch.mm, A, B) == 0


@pytest.mark.parametrize("cpu", ["vendor_id: GenuineIntel flags: avx512f", "vendor_id: AuthenticAMD flags: amx_bf16"])
def test_other_cpus_keep_the_default(cpu, monkeypatch):
    monkeypatch.setattr(matmul, "_cpu_description", lambda: cpu)
    assert not prefers_onednn.__wrapped__()


@on_onednn
def test_a_onednn_that_rounds_is_not_used(monkeypatch):
    monkeypatch.setattr(torch, "mm", lambda left, right: left @ right.bfloat16().float())
    assert not prefers_onednn.__wrapped__()


def test_autograd_autocast_and_the_flop_counter_see_no_difference():
    def observe(scope, dtype):
        left, right = (each.to(dtype, copy=True).requires_grad_() for each in (A, B))
        with scope(), FlopCounterMode(display=False) as counter:
            (gradient,) = torch.autograd.grad((left @ right).square().sum(), left, create_graph=True)
            (second,) = torch.autograd.grad(gradient.square().sum(), right)
        return second, counter.get_total_flops()

    second, flops = observe(fast_fp32_matmuls, torch.float32)
    exact, plain_flops = observe(nullcontext, torch.float64)
    assert distance(second, exact) < FP32
    assert flops == plain_flops > 0
    with fast_fp32_matmuls(), torch.autocast("cpu"):
        assert torch.equal(A @ B, A.bfloat16() @ B.bfloat16())


@on_onednn
def test_one_compiled_graph_serves_inside_and_outside(onednn_matmuls):
    graphs = []
    uncompiled = torch.compiler.disable(lambda a, b: a @ b, recursive=False)
    both = torch.compile(lambda a, b: (a @ b, uncompiled(a, b)), backend=lambda g, _: graphs.append(g) or g)
    assert onednn_matmuls(both, A, B) == 0
    with fast_fp32_matmuls():
        assert onednn_matmuls(both, A, B) == 2
    assert len(graphs) == 1


@on_onednn
@pytest.mark.parametrize("more", ["", "ensemble.size=2"])
def test_a_run_uses_onednn_while_it_lasts_and_resumes_exactly(more, onednn_matmuls):
    assert onednn_matmuls(run, f"{WIDE} {more}", "whole") >= 3 * 4  # the passes of the wide layer in each step
    assert onednn_matmuls(torch.mm, A, B) == 0
    run(f"{WIDE} {more} train.max_steps=1")
    run(f"{WIDE} {more}")
    assert same_bits(weights("run"), weights("whole"))
