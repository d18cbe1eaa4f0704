"""The native kernel against the torch code that defines it, on every path that this CPU has."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from lockstep.precision import Cast, Format, native
from lockstep.precision.casts import DELAYED, ROW, TENSOR, hadamard, quantize_operand
from lockstep.precision.formats import E2M1, E4M3, E5M2
from lockstep.precision.native import build
from lockstep.precision.recipes import RECIPES, quantized_passes
from lockstep.precision.scales import SCALE_RULES

PRESETS = [casts for recipe in RECIPES.values() for casts in quantized_passes(recipe).values()]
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
    transform = rng.choice([None, None, None, hadamard, reversed_axis])

    def cast():
        format = rng.choice([E4M3, E5M2, E2M1, Format(rng.randint(1, 6), rng.randint(0, 10))])
        if not transform and rng.random() < 0.15:
            return Cast(format, scale=DELAYED, stochastic=rng.random() < 0.3)
        sides = [1, 1, 1, 2, 3, 16, 24, None], [1, 2, 5, 16, 32, 48, 64, 128, 256, None]
        block = rng.choice([TENSOR, ROW, *[tuple(map(rng.choice, sides))] * 4])
        return Cast(format, block, rng.choice(list(SCALE_RULES)), rng.random() < 0.3, transform)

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


def some_operands(seed, sizes=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    *rows, inner = sizes or rng.choices(SIZES, k=3)
    groups = rng.choice([(), (), (), (1,), (3,)])
    operands = [
        native.Operand(some_matrix(rng, (*groups, count, inner)), cast, torch.tensor(2 ** rng.uniform(-8, 8)), rng.randrange(6))
        for count, cast in zip(rows, some_casts(rng), strict=True)
    ]
    return operands, torch.tensor(rng.randrange(-(2**40), 2**40))


def by_reference(operand, key):
    """The codes, and the inverse scale of each."""
    cast = replace(operand.cast, transform=hadamard_in_order) if operand.cast.transform is hadamard else operand.cast
    found = quantize_operand(operand.matrix, cast, operand.delayed_scale, key, operand.number)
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
    error = (4 + a.shape[-1] ** 0.5) * 2**-23 * size + a.shape[-1] * 2**-149
    in_range = size < 3e38
    assert ((product - exact).abs() <= error)[in_range].all()
    assert product[exact.isnan() & size.isnan()].isnan().all()
    for operand, amax in zip(operands, amaxes, strict=True):
        assert bits(amax) == bits(operand.matrix.abs().amax())


def test_codes_and_scales_have_the_references_bits(path):
    for seed in range(CASES):
        operands, key = some_operands(seed)
        for operand in operands:
            for ours, theirs in zip(native.codes_and_scales(operand, key, path), by_reference(operand, key), strict=True):
                assert bits(ours).equal(bits(theirs)), (seed, operand.cast)


def test_products_are_the_references_but_for_the_order_of_the_sums(path):
    for seed in range(CASES):
        try:
            check_product(*some_operands(seed), path)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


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
    assert hadamard_in_order(matrix).equal(hadamard(matrix))
