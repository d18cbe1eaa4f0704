"""Tensor cores' sums, against the published rule in exact arithmetic, one product at a time."""

import math
from dataclasses import replace
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep import quantize
from lockstep.core.errors import UserError
from lockstep.core.world import ALONE
from lockstep.native import build
from lockstep.precision import RECIPES, Cast, RandomHadamard, Recipe, accumulators, scaled_mm
from lockstep.precision.formats import E4M3 as E4M3_FORMAT
from lockstep.precision.policy import Precision
from tests.lockstep.precision.layer import operands
from tests.lockstep.precision.test_experts import EVEN, Stacked
from tests.support import MLP, PLAIN_SGD, config, parity, run, same_bits, training, updates, weights

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LEAST_EXPONENT = {E4M3: -6, E5M2: -14}
CHIPS = {"h100": (32, 128), "h100_fast": (32, math.inf), "ada": (16, 128)}  # the group, and the chain
HAS_KERNEL = "avx2" in build.supported()


@pytest.fixture(params=["auto", "reference"])
def kernel(request, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_KERNEL", request.param)
    assert request.param == "reference" or not HAS_KERNEL or build.choose("auto").path != "reference"


def exponent(value):
    return math.frexp(value)[1] - 1


def truncated(value, to_exponent):
    unit = Fraction(2) ** to_exponent
    return math.trunc(value / unit) * unit


def oracle(a, b, chip, fraction_bits=13):
    """The dot product of two float8 vectors."""
    group, chain = CHIPS[chip]
    terms = [
        (
            Fraction(x) * Fraction(y),
            max(exponent(x), LEAST_EXPONENT[a.dtype]) + max(exponent(y), LEAST_EXPONENT[b.dtype]),
        )
        for x, y in zip(a.float().tolist(), b.float().tolist(), strict=True)
    ]
    total, running = torch.zeros(()), Fraction(0)
    for start in range(0, len(terms), group):
        counted = [
            (value, own) for value, own in (*terms[start : start + group], (running, exponent(running))) if value
        ]
        top = max((own for _, own in counted), default=0)
        running = sum(truncated(value, top - fraction_bits) for value, _ in counted)
        running = truncated(running, exponent(running) - 13)
        if (start + group) % chain == 0 or start + group >= len(terms):
            total, running = total + float(running), Fraction(0)
    return total.item()


def codes(rows, inner, dtype):
    """Rows in turn of normal values, of any finite codes, of positive values, of few values, and of subnormals."""
    any_code = torch.randint(256, (rows, inner), dtype=torch.uint8).view(dtype).float().nan_to_num(0, 0, 0)
    normal = torch.randn(rows, inner)
    sparse = any_code * (torch.rand(rows, inner) < 0.1)
    kinds = torch.stack([normal, any_code, normal + 3, sparse, normal * 2.0 ** (LEAST_EXPONENT[dtype] - 1)])
    return kinds[torch.arange(rows) % 5, torch.arange(rows)].to(dtype)


def bits(tensor):
    return tensor.detach().contiguous().view(torch.int32)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("dtypes", "inner"), [((E4M3, E4M3), 270), ((E5M2, E4M3), 150), ((E4M3, E5M2), 21)])
def test_sums_are_the_oracles_and_one_bit_more_or_less_would_show(monkeypatch, chip, dtypes, inner):
    a, b = (codes(5, inner, dtype) for dtype in dtypes)
    expected = torch.tensor([[oracle(x, y, chip) for y in b] for x in a])
    for name in ("auto", "reference"):
        monkeypatch.setenv("LOCKSTEP_KERNEL", name)
        assert bits(scaled_mm(a, b.T, 1, 1, accumulator=chip)).equal(bits(expected))
    for wrong in (12, 14):
        monkeypatch.setattr(accumulators, "FRACTION_BITS", wrong)
        assert not scaled_mm(a, b.T, 1, 1, accumulator=chip).equal(expected)


def test_special_values_spread_as_in_fp32_and_zero_is_positive(kernel):
    a = torch.tensor([[math.inf, 1], [math.inf, -math.inf], [math.nan, 0], [1, -1], [-0.0, -0.0]]).to(E5M2)
    b = torch.tensor([[1.0, 0, -2], [1, 1, 0]]).to(E4M3)
    found = scaled_mm(a, b, -1, 1, accumulator="h100_fast")
    torch.testing.assert_close(found, -(a.float() @ b.float()), rtol=0, atol=0, equal_nan=True)
    assert not found[found == 0].signbit().any()
    assert scaled_mm(a[:, :0], b[:0], 1, 1, accumulator="h100").equal(torch.zeros(5, 3))
    assert scaled_mm(a[:0], b, 1, 1, accumulator="h100").shape == (0, 3)


def test_scales_are_multiplied_first_and_fp32_is_torchs_own():
    a, b = torch.randn(16, 64).to(E4M3), torch.randn(32, 64).to(E4M3).T
    rows, columns = torch.rand(16, 1), torch.rand(1, 32)
    expected = scaled_mm(a, b, 1, 1, accumulator="ada") * (rows * columns)
    assert scaled_mm(a, b, rows, columns, accumulator="ada", out_dtype=torch.bfloat16).equal(expected.bfloat16())
    scales = torch.tensor(0.3), torch.tensor(1.7)
    torch.testing.assert_close(scaled_mm(a, b, *scales), torch._scaled_mm(a, b, *scales, out_dtype=torch.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.ones(2, 4)}, "not torch.float32"),
        ({"b": torch.ones(3, 4).to(E4M3)}, r"not \[2, 4\] and \[3, 4\]"),
        ({"scale_b": torch.ones(3, 1)}, r"scale_b must be one fp32 number, or \[1, 3\]"),
        ({"accumulator": "b200"}, "one of fp32, h100, h100_fast, ada"),
        ({"out_dtype": E4M3}, "out_dtype must be"),
    ],
)
def test_scaled_mm_refuses(change, message):
    fine = {"a": torch.ones(2, 4).to(E4M3), "b": torch.ones(4, 3).to(E4M3), "scale_a": 1, "scale_b": 1}
    with pytest.raises(UserError, match=message):
        scaled_mm(**fine | change)


def passes(precision, chip, x, w, g, wrap=lambda model: model):
    linear = nn.Linear(*reversed(w.shape), bias=False)
    linear.weight.data = w
    x = x.clone().requires_grad_()
    torch.manual_seed(0)
    y = wrap(quantize(linear, precision, accumulator=chip))(x)
    return y, *torch.autograd.grad(y, (x, linear.weight), g)


@pytest.mark.parametrize("chip", CHIPS)
def test_all_three_passes_add_as_the_chip_does_and_only_the_first_is_fast(kernel, chip):
    def cast(tensor, dtype):
        scale = torch.tensor(torch.finfo(dtype).max) / tensor.abs().max()
        return (tensor * scale).to(dtype), 1 / scale

    x, w, g = (each.abs() for each in operands(0, sizes=(140, 150, 160)))
    (a, of_a), (b, of_b), (c, of_c) = cast(x, E4M3), cast(w, E4M3), cast(g, E5M2)
    slow = chip.removesuffix("_fast")
    expected = (
        scaled_mm(a, b.T, of_a, of_b, accumulator=chip),
        scaled_mm(c, b, of_c, of_b, accumulator=slow),
        scaled_mm(c.T, a, of_c, of_a, accumulator=slow),
    )
    assert all(map(torch.equal, passes("fp8_current", chip, x, w, g), expected))


def test_blockwise_scales_apply_to_each_chain(kernel):
    def cast(block):
        scale = (448 / block.abs().max()).log2().floor().exp2()
        return (block * scale).to(E4M3), 1 / scale

    x, w, g = operands(1, sizes=(3, 300, 130))
    y = passes("fp8_blockwise", "h100", x, w, g)[0]
    for row, column in ((0, 5), (2, 129)):
        expected = torch.zeros(())
        for own, tile in zip(x[row].split(128), w.split(128)[column // 128].split(128, 1), strict=True):
            (a, of_a), (b, of_b) = cast(own), cast(tile)
            expected += oracle(a, b[column % 128], "h100") * (of_a * of_b)
        assert y[row, column] == expected


OWN_RULE = Cast(E4M3_FORMAT, (1, None), lambda blocks, format: 100 / blocks.abs().amax(-1))
ROTATED = Cast(E4M3_FORMAT, (1, 128), "power_of_two", stochastic=True, transform=RandomHadamard(128))


@pytest.mark.parametrize(
    ("precision", "chip", "sizes"),
    [
        ("fp8", "h100_fast", (1, 1, 1)),
        ("fp8_current", "h100_fast", (131, 290, 41)),
        ("fp8_rowwise", "ada", (70, 17, 133)),
        ("fp8_blockwise", "h100", (130, 257, 9)),
        (Recipe.of(OWN_RULE), "h100", (9, 140, 20)),
        (Recipe.of(ROTATED), "h100", (9, 140, 20)),
    ],
)
def test_the_kernel_gives_the_references_bits_on_any_number_of_threads(monkeypatch, precision, chip, sizes):
    given, before = operands(2, sizes=sizes), torch.get_num_threads()
    found = []
    for name, threads in (("reference", before), ("auto", 3), ("auto", before)):
        monkeypatch.setenv("LOCKSTEP_KERNEL", name)
        torch.set_num_threads(threads)
        found.append(dict(enumerate(passes(precision, chip, *given))))
    assert same_bits(found[1], found[0])
    assert same_bits(found[2], found[0])


@pytest.mark.parametrize("precision", ["fp8_current", "fp8_rowwise", "fp8_blockwise"])
def test_an_overflow_shows(kernel, precision):
    x, w, g = operands(3, sizes=(4, 40, 6))
    x[1, 7] = math.inf
    assert passes(precision, "h100", x, w, g)[0][1].isnan().all()


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x.flip(-1), x.flip(-2), is_causal=True)


SITES = {
    "convolution": (lambda: nn.Conv2d(4, 6, 3, groups=2), lambda model: model(torch.randn(2, 4, 6, 6)), 1),
    "experts": (lambda: Stacked("grouped_mm"), lambda model: model(torch.randn(sum(EVEN), 48), EVEN), 4),
    "attention": (Attention, lambda model: model(torch.randn(2, 2, 9, 8)), 2),
}


@pytest.mark.parametrize("site", SITES)
def test_every_kind_of_layer_gets_the_accumulator(monkeypatch, site):
    make, call, matmuls = SITES[site]

    def output(kernel, chip):
        monkeypatch.setenv("LOCKSTEP_KERNEL", kernel)
        torch.manual_seed(0)
        return call(quantize(make(), "fp8_current", attention=site == "attention", accumulator=chip))

    calls, sums = [], accumulators.sums
    monkeypatch.setattr(accumulators, "sums", lambda *arguments: calls.append(arguments) or sums(*arguments))
    assert output("reference", "h100").equal(output("auto", "h100"))
    assert len(calls) == matmuls * (1 if HAS_KERNEL else 2)
    assert not output("auto", "h100").equal(output("auto", "fp32"))


def test_vmap_gives_each_member_its_own_result(kernel):
    model = quantize(nn.Linear(140, 9, bias=False), "fp8_rowwise", accumulator="h100_fast")
    x = torch.randn(3, 5, 140)
    assert torch.vmap(model)(x).equal(torch.stack([model(each) for each in x]))


@pytest.mark.slow
def test_compiled_and_exported_layers_give_the_same_bits(kernel):
    x, w, g = operands(4, sizes=(20, 140, 130))
    eager = passes("fp8_current", "h100_fast", x, w, g)
    torch.compiler.reset()
    compiled = passes(
        "fp8_current", "h100_fast", x, w, g, lambda model: torch.compile(model, fullgraph=True, backend="aot_eager")
    )
    assert all(map(torch.equal, compiled, eager))
    model = quantize(nn.Linear(40, 9, bias=False), "fp8_current", accumulator="h100")
    exported = torch.export.export(model, (x[:, :40],))
    assert "lockstep" not in str(exported.graph)
    assert exported.module()(x[:, :40]).equal(model(x[:, :40]))


@pytest.mark.parametrize(
    ("precision", "options", "message"),
    [
        ("mxfp8", {}, r"accumulator=h100 has no rule for blocks of \(1, 32\)"),
        ("int8", {}, "only for operands in E4M3 or E5M2"),
        ("int4_weights", {}, "only for operands in E4M3 or E5M2"),
        ("fp8", {"rules": [{"precision": "nvfp4", "from_step": 9}]}, "only for operands"),
        ("fp8_blockwise", {"accumulator": "h100_fast"}, "a scale every 128 values. Use h100"),
        ("fp8_blockwise", {"accumulator": "ada"}, "a scale every 128 values. Use h100"),
        ("fp8_rowwise", {"attention": True}, "no rule for attention"),
        ("fp8_rowwise", {"grouped_kernel": True}, "runs on one"),
        ("fp8", {"accumulator": None}, "must be one of"),
    ],
)
def test_what_has_no_rule_is_refused(precision, options, message):
    with pytest.raises(UserError, match=message):
        quantize(nn.Sequential(nn.Linear(8, 8), Attention()), precision, **{"accumulator": "h100"} | options)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("precision=mxfp8", "no rule for mxfp8"), ("precision=fp8 precision.backend=te", "adds in its own way")],
)
def test_a_command_refuses_before_it_begins(overrides, message):
    with pytest.raises(UserError, match=message):
        config(f"{MLP} {overrides} precision.accumulator=ada")


def test_a_gpu_with_fp8_matmuls_emulates_too(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    asked, gpu = Precision(recipe=RECIPES["fp8"]), torch.device("cuda")
    assert (asked.on(gpu).backend, replace(asked, accumulator="ada").on(gpu).backend) == ("torch", "emulated")


H100 = f"{MLP} {PLAIN_SGD} precision=fp8 precision.accumulator=h100"


@pytest.mark.parametrize("more", ["ensemble.size=2", "precision.level=O1"])
def test_the_accumulator_reaches_other_engines(more):
    ours, ideal = (updates(training(f"{H100} {more} precision.accumulator={chip}"), 1) for chip in ("h100", "fp32"))
    assert not same_bits(ours, ideal)


def test_a_run_records_its_accumulator_and_resumes_with_no_other():
    assert run(f"{H100} train.max_steps=3")["precision"]["accumulator"] == "h100"
    run(f"{H100} train.max_steps=1", "resumed")
    with pytest.raises(UserError, match=r"precision\.accumulator"):
        run(f"{H100} train.max_steps=3 precision.accumulator=fp32", "resumed")
    run(f"{H100} train.max_steps=3", "resumed")
    assert same_bits(weights("resumed"), weights("run"))


@pytest.mark.slow
def test_parity_passes():
    assert parity(ALONE, f"{H100} parity.steps=2")
