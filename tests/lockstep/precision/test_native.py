r"""The native kernel against the torch code that defines it, on every path that this CPU has.

To run the C++ under the sanitisers, which takes several minutes:

    XDG_CACHE_HOME=$(mktemp -d) CXX="g++ -g -fsanitize=address,undefined -fno-sanitize-recover=all" \
        ASAN_OPTIONS=detect_leaks=0 \
        LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
        pytest -s tests/lockstep/precision/test_native.py tests/lockstep/test_attention.py
"""

import copy
import itertools
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep import quantize
from lockstep.core.trees import leaves
from lockstep.native import build
from lockstep.precision import UNQUANTIZED, Cast, Format, RandomHadamard, Recipe, native, state_dict
from lockstep.precision.arithmetic import Arithmetic, Scaling
from lockstep.precision.casts import DELAYED, NO_HISTORY, ROW, TENSOR, quantize_operand
from lockstep.precision.formats import E2M1, E4M3, E5M2
from lockstep.precision.recipes import RECIPES, quantized_passes
from lockstep.precision.rotations import hadamard
from lockstep.precision.scales import AMAX_RULES, COMPARING, MS_EDEN
from tests.lockstep.precision.layer import SUMMATION
from tests.support import distance

MATMULS = [casts for recipe in RECIPES.values() for casts in quantized_passes(recipe).values()]
PRESETS = [tuple(replace(cast, from_forward=False) for cast in casts) for casts in MATMULS if casts[0].rounds]
SIZES = [1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 48, 65, 100, 129, 200]
ROTATION = hadamard(torch.eye(16))
CASES = 400


@pytest.fixture(params=build.PATHS)
def path(request):
    if request.param not in build.supported():
        pytest.skip("this CPU lacks the instructions")
    return build.choose(request.param).path


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def hadamard_in_order(matrix):
    """`hadamard`, whose BLAS may add in any order, with the terms added from the first to the last."""
    runs = F.pad(matrix, (0, -matrix.shape[-1] % 16)).unflatten(-1, (-1, 16))
    return sum(runs[..., [row]] * ROTATION[row] for row in range(16)).flatten(-2)


def reversed_axis(matrix):
    return matrix.flip(-1)


def some_casts(rng):
    if rng.random() < 0.5:
        return rng.choice(PRESETS)
    transform = rng.choice([None, None, None, hadamard, reversed_axis, RandomHadamard(128)])

    def cast():
        format = rng.choice(
            [E4M3, E5M2, E2M1, Format(rng.randint(1, 6), rng.randint(0, 10)), Format(0, rng.randint(1, 10))]
        )
        if rng.random() < 0.15:
            return Cast(format, rng.choice([(1, 16), (16, 16)]), rng.choice(COMPARING), transform=transform)
        if isinstance(transform, RandomHadamard) and rng.random() < 0.3:
            return Cast(format, (1, 16), MS_EDEN, transform=transform)
        if not transform and rng.random() < 0.15:
            return Cast(format, scale=DELAYED, stochastic=rng.random() < 0.3)
        sides = [1, 1, 1, 2, 3, 16, 24, None], [1, 2, 5, 16, 32, 48, 64, 128, 256, None]
        block = rng.choice([TENSOR, ROW, *[tuple(map(rng.choice, sides))] * 4])
        return Cast(format, block, rng.choice(list(AMAX_RULES)), rng.random() < 0.3, transform)

    return cast(), cast()


def some_matrix(rng, shape):
    values = torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp2()
    kind = rng.choice(["plain"] * 5 + ["scaled", "decades", "ties", "zeros", "subnormal", "huge", "special"])
    if kind == "scaled":
        values *= 10 ** rng.uniform(-36, 33)
    elif kind == "decades":
        values *= 10 ** torch.empty(*shape[:-1], 1).uniform_(-42, 30)
    elif kind == "ties":
        values = (4 * values).round() / 8
    elif kind == "zeros":
        values *= torch.rand(shape) < rng.choice([0, 0.02, 0.5])
    elif kind == "subnormal":
        values *= 1e-40
    elif kind == "huge":
        values.view(-1)[rng.randrange(values.numel())] = rng.choice([3.4e38, -2e38, 1e30])
    elif kind == "special":
        values.view(-1)[rng.randrange(values.numel())] = rng.choice([torch.inf, -torch.inf, torch.nan])
    layouts = [
        lambda: values,
        lambda: values.mT.contiguous().mT,
        lambda: F.pad(values, (1, 2), value=torch.nan)[..., 1:-2],
        lambda: F.pad(values.mT, (2, 1), value=torch.nan)[..., 2:-1].mT,
        lambda: torch.stack([values, values * torch.nan], -1)[..., 0],
        lambda: values[..., :1, :].expand(shape),
        lambda: values[..., :1].expand(shape),
    ]
    return rng.choices(layouts, [4, 4, 2, 2, 1, 1, 1])[0]()


def some_scale(rng):
    exponent = rng.uniform(-8, 8)
    return torch.tensor(NO_HISTORY if exponent > 4 else 2**exponent)


def some_operands(seed, sizes=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    *rows, inner = sizes or rng.choices(SIZES, k=3)
    groups = rng.choice([(), (), (), (1,), (3,)])
    operands = [
        native.Operand(some_matrix(rng, (*groups, count, inner)), cast, some_scale(rng), rng.randrange(6))
        for count, cast in zip(rows, some_casts(rng), strict=True)
    ]
    return operands, torch.tensor(rng.randrange(-(2**40), 2**40))


def in_order(cast):
    return replace(cast, transform=hadamard_in_order) if cast.transform is hadamard else cast


def by_reference(operand, key):
    """The codes, and the inverse scale of each."""
    found = quantize_operand(operand.matrix, in_order(operand.cast), operand.delayed_scale, key, operand.number)
    return found.unblocked(found.values), found.unblocked(found.inverse_scale.expand_as(found.values))


def bits(values):
    return torch.where(values.isnan(), torch.nan, values).view(torch.int32)


def check_product(operands, key, path):
    product, amaxes = native.matmul(*operands, key, path)
    quantized = [by_reference(operand, key) for operand in operands]
    if all(operand.cast.block == TENSOR for operand in operands):
        a, b = (codes.double() for codes, _ in quantized)
        scale = quantized[0][1].flatten()[0] * quantized[1][1].flatten()[0]
    else:
        a, b = ((codes * inverse).double() for codes, inverse in quantized)
        scale = 1
    exact, size = a @ b.mT * scale, a.abs() @ b.abs().mT * scale
    # Each addition may round by half a unit in the last place, and such errors add up like a random walk.
    # But one value that is rotated becomes many equal terms, whose errors are alike.
    roundings = a.shape[-1] / 2 if operands[0].matrix.shape[-1] == 1 else a.shape[-1] ** 0.5
    error = (4 + roundings) * 2**-23 * size + a.shape[-1] * 2**-149
    in_range = size < 3e38
    assert ((product - exact).abs() <= error)[in_range].all()
    assert product[exact.isnan() & size.isnan()].isnan().all()
    for operand, amax in zip(operands, amaxes, strict=True):
        assert bits(amax) == bits(operand.matrix.abs().amax())


def test_codes_and_scales_have_the_references_bits(path):
    for seed in range(CASES):
        operands, key = some_operands(seed)
        for operand in operands:
            codes, inverse_scales = by_reference(operand, key)
            found = *native.codes_and_scales(operand, key, path), native.rounded(operand, key, path)
            for ours, theirs in zip(found, (codes, inverse_scales, codes * inverse_scales), strict=True):
                assert bits(ours).equal(bits(theirs)), (seed, operand.cast)


def test_products_are_the_references_but_for_the_order_of_the_sums(path):
    for seed in range(CASES):
        try:
            check_product(*some_operands(seed), path)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


def test_health_readings_are_the_references(path):
    for seed in range(CASES // 2):
        (a, b), key = some_operands(seed)
        operands, scaling = (a.matrix, b.matrix, b.matrix), Scaling(a.delayed_scale.expand(3), key)

        def readings(kernel, casts):
            return Arithmetic(Recipe(casts), "emulated", kernel=kernel).readings(operands, scaling, 5, {})  # noqa: B023

        ours, theirs = readings(path, (a.cast, b.cast)), readings("reference", (in_order(a.cast), in_order(b.cast)))
        least = torch.tensor([1, 1, 1, 1, 10]) * 1e-6  # a ratio that is off by 1e-6 is off by 4e-6 dB, also near 0 dB
        assert (((ours - theirs).abs() <= least + 1e-5 * theirs.abs()) | (bits(ours) == bits(theirs))).all(), seed


@pytest.mark.parametrize("sizes", [(300, 530, 1100), (5, 3, 20011), (4001, 9, 30)])
def test_large_products_are_right_and_the_same_on_any_number_of_threads(path, threads, sizes):
    for seed in range(4):
        operands, key = some_operands(seed, sizes)
        threads(1)
        alone = native.matmul(*operands, key, path)[0]
        threads(3)
        assert bits(native.matmul(*operands, key, path)[0]).equal(bits(alone))
        threads(1)
        check_product(operands, key, path)


def test_the_oracles_rotation_is_the_references():
    matrix = torch.randn(50, 70)
    torch.testing.assert_close(hadamard_in_order(matrix), hadamard(matrix), rtol=0, atol=1e-6)


def test_operands_that_do_not_fit_are_refused(path):
    a, b = (native.Operand(torch.ones(4, inner), Cast(E4M3)) for inner in (8, 9))
    with pytest.raises(RuntimeError, match=r"\[4, 8\] and \[9, 4\] cannot be multiplied"):
        native.matmul(a, b, None, path)


def test_blocks_of_subnormals_keep_their_share_of_a_product(path):
    """bf16 instructions would flush them to zero."""
    cast = RECIPES["mxfp8"].forward[0]
    a, b = (native.Operand(torch.full((2, 32), 2.0**exponent), cast) for exponent in (-130, 100))
    assert native.matmul(a, b, None, path)[0].tolist() == [[2.0**-25] * 2] * 2


@pytest.mark.filterwarnings("ignore:TF32 acceleration")
def test_it_multiplies_itself_where_the_user_has_switched_onednn_off(path):
    with torch.backends.mkldnn.flags(enabled=False):
        check_product([native.Operand(torch.randn(70, 90), Cast(E4M3))] * 2, None, path)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.paths = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "lockstep":
            self.paths.append(arguments[-2])
        return function(*arguments, **options or {})


LAYERS = {
    "linear": lambda: (nn.Linear(70, 45), torch.randn(3, 23, 70)),
    "grouped convolution": lambda: (nn.Conv2d(6, 10, 3, groups=2, padding=1), torch.randn(2, 6, 7, 5)),
}
OWN = {
    "six bits": Recipe.of(Cast(Format(3, 2), (2, 24), "exact"), gradient=Cast(Format(5, 9), ROW, "mx_floor", True)),
    "one stochastic scale": Recipe.of(Cast(E4M3, stochastic=True)),
    "own transform": Recipe.of(Cast(E4M3, (1, 32), "mx_ceil", transform=reversed_axis)),
    "rotated weights": Recipe(
        tuple(replace(cast, transform=RandomHadamard()) for cast in RECIPES["int4_weights"].forward),
        (UNQUANTIZED, replace(UNQUANTIZED, from_forward=True)),
    ),
}
KERNEL_CALLS = {"quartet2": 5, "int4_weights": 2, "rotated weights": 2}  # in a step; otherwise one for each matmul


def two_steps(recipe, layer, asked, monkeypatch):
    """The second has delayed scales, and other noise."""
    monkeypatch.setenv("LOCKSTEP_KERNEL", asked)
    torch.manual_seed(0)
    model, x = LAYERS[layer]()
    optimizer = torch.optim.SGD(quantize(model, recipe, convolutions=True).parameters(), lr=0)
    for _ in range(2):
        y = model(x.requires_grad_())
        y.backward(torch.randn_like(y) / 64)
        optimizer.step()
    return [y, x.grad, model.weight.grad], state_dict(model)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", [*RECIPES, *OWN])
def test_a_quantised_layer_trains_as_on_the_reference(path, name, layer, monkeypatch):
    recipe = (RECIPES | OWN)[name]
    with Calls() as calls:
        theirs, their_state = two_steps(recipe, layer, "reference", monkeypatch)
        ours, our_state = two_steps(recipe, layer, path, monkeypatch)
    assert calls.paths == [path] * 2 * KERNEL_CALLS.get(name, 3)
    assert max(map(distance, ours, theirs)) < SUMMATION
    assert all(our_state[key].equal(tensor) for key, tensor in their_state.items())


@pytest.mark.parametrize("name", ["fp8", "fp8_current", "nvfp4", "quartet2"])
@pytest.mark.parametrize("shared", [False, True])
def test_under_vmap_each_member_has_its_own_scales_and_noise(path, threads, name, shared):
    casts = RECIPES[name].weight_gradient

    def product(a, b, scale, key):
        left, right = native.Operand(a, casts[0], scale), native.Operand(b, casts[1], scale)
        return (
            *native.matmul(left, right, key, path),
            native.readings(left, key, path),
            native.rounded(right, key, path),
        )

    sizes = 10 ** torch.linspace(-3, 3, 6).view(2, 3)
    a, b = torch.randn(2, 3, 2, 19, 40) * sizes[..., None, None, None], torch.randn(2, 3, 2, 5, 40)
    b = b[:1, :1].expand_as(b) if shared else b
    arguments = a, b, 1 / sizes, torch.arange(6).view(2, 3)
    dims = (0, None if shared else 0, 0, 0)
    threads(2)
    stacked = torch.vmap(torch.vmap(product, dims), dims)(a, b[0, 0] if shared else b, *arguments[2:])
    for member in itertools.product(range(2), range(3)):
        alone = product(*(each[member] for each in arguments))
        assert all(together[member].equal(own) for together, own in zip(stacked, alone, strict=True))


@pytest.mark.slow
def test_the_compiler_takes_it_into_one_graph_for_any_size_and_format(path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_KERNEL", path)
    torch.compiler.reset()
    for recipe in ("nvfp4", "quartet2", OWN["six bits"]):
        eager = quantize(nn.Linear(40, 24), recipe)
        compiled = torch.compile(copy.deepcopy(eager), backend="aot_eager", fullgraph=True, dynamic=True)
        for x in (torch.randn(9, 40), torch.randn(33, 40)):
            outputs = [model(x) for model in (eager, compiled)]
            sum(outputs).square().sum().backward()
            assert outputs[0].equal(outputs[1])
            assert eager.weight.grad.equal(compiled.weight.grad)


@pytest.mark.parametrize("asked", ["auto", "reference"])
def test_a_second_derivative_under_torch_func_is_that_of_the_exact_matmul(asked, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_KERNEL", asked)
    plain = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    x = torch.randn(16, 32)

    def penalty_gradient(model):
        def penalty(weights):
            slope = torch.func.grad(lambda x, weights: torch.func.functional_call(model, weights, x).sum(), (0, 1))
            return sum(each.square().sum() for each in leaves(slope(x, weights)))

        return torch.func.grad(penalty)(dict(model.named_parameters()))

    fine = quantize(copy.deepcopy(plain), Recipe.of(Cast(Format(5, 10))))
    assert 0 < distance(penalty_gradient(fine), penalty_gradient(plain)) < 2e-3


def test_an_exported_program_needs_no_operator_of_ours():
    model, x = quantize(nn.Linear(32, 8), "mxfp8").eval(), torch.randn(4, 32)
    program = torch.export.export(model, (x,))
    assert "lockstep" not in program.graph_module.code
    assert distance(program.module()(x), model(x)) < SUMMATION
