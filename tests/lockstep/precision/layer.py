"""One converted layer, driven by hand."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lockstep.modules.calling import Signature
from lockstep.precision.arithmetic import READINGS
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import RECIPES, with_casts
from lockstep.precision.wrapper import PrecisionWrapper
from tests.support import distance


def varied(name, **changes):
    """A preset with these fields of all its casts changed."""
    return with_casts(RECIPES[name], lambda _, cast: replace(cast, **changes))


DELAYED, CURRENT, ROWWISE, MXFP8 = (RECIPES[name] for name in ("fp8", "fp8_current", "fp8_rowwise", "mxfp8"))
MXFP4 = varied("mxfp4", stochastic=False)
SUMMATION = 1e-6  # what the order of an fp32 sum may change; one value rounded the other way is about 1e-3


class Result(NamedTuple):
    y: Tensor
    dx: Tensor
    dw: Tensor
    readings: Tensor  # [roles, readings]


def through(recipe, x, w, g, scales=None, emulated=True, key=0):
    linear = nn.Linear(w.shape[1], w.shape[0], bias=False, device=x.device)
    linear.weight.data = w.clone()
    network = PrecisionWrapper(linear, Signature(), Precision(recipe=recipe, emulated=emulated), x.device)
    x, probe = x.clone().requires_grad_(), torch.zeros(1, 1, 3, len(READINGS), device=x.device, requires_grad=True)
    scales = torch.ones(3, device=x.device) if scales is None else scales
    y = network(x, QuantizerInputs(scales[None], probe, key=torch.tensor(key)))
    y.backward(g)
    return Result(y.detach(), x.grad, linear.weight.grad, probe.grad[0, 0])


def operands(seed, multiple=1, sizes=None):
    """An input, a weight and a gradient of random sizes, whose rows and columns differ in magnitude."""
    generator = torch.Generator().manual_seed(seed)
    rows, inner, columns = (
        sizes or (multiple * torch.randint(1, 1 + 96 // multiple, (3,), generator=generator)).tolist()
    )

    def draw(m, n):
        spread = [(2 * torch.randn(shape, generator=generator)).exp2() for shape in ((m, 1), (1, n))]
        overall = 10 ** torch.empty(()).uniform_(-4, 2, generator=generator)
        return torch.randn(m, n, generator=generator) * spread[0] * spread[1] * overall

    return draw(rows, inner), draw(columns, inner), draw(rows, columns)


def hard_operands(rows, inner):
    normal = torch.randn(rows, inner, generator=torch.Generator().manual_seed(0))
    decades = normal * torch.logspace(-4, 4, rows)[:, None]
    return {"normal": normal, "bf16": normal.bfloat16(), "zero": normal * 0, "eight decades": decades}


def errors(result, expected):
    return max(distance(ours, torch.as_tensor(theirs)) for ours, theirs in zip(result[:3], expected, strict=True))
