"""The damage that a low precision does in each matmul: the error of the gradient when that matmul alone is quantised.

One measure serves all three matmuls of a layer, since training feels each of them only through the gradient. The
errors of different matmuls are nearly independent, so their damages add up, and a deep model is measured in groups.
"""

import glob
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep.core.autocast import autocast_dtype
from lockstep.core.errors import UserError
from lockstep.modules.noise import generators_preserved
from lockstep.modules.spec import seed_host
from lockstep.modules.tensors import preserved
from lockstep.precision.coverage import LayerPass
from lockstep.precision.library import health, quantize, unquantize
from lockstep.precision.recipes import PASSES

_NEGLIGIBLE = 1e-8  # of the mean square of all gradients: below it, a module's own is mostly fp32's rounding
_TRUST = 0.75  # the power of a layer's leverage with which its damage is expected to grow, as on SmolLM2-135M


class Measurement(NamedTuple):
    """What one batch shows of each quantised matmul that it reaches."""

    damage: dict[LayerPass, float]
    flops: dict[LayerPass, float]  # as a share of those of all weight matmuls and convolutions
    grouped: set[str]  # the layers whose damage is a share of a group's
    high: str  # the precision in which the model runs without `quantize`: fp32 or bf16


def measure(
    model: nn.Module, loss: Callable[[], Tensor], arguments: Mapping[str, Any], groups: int, seed: int = 0
) -> Measurement:
    """Try what `quantize(model, **arguments)` converts. The model, its gradients and the generators are kept."""
    weights = list(model.parameters())
    grads = [weight.grad for weight in weights]
    try:
        with generators_preserved(weights[0].device), torch.compiler.set_stance("force_eager"), torch.enable_grad():
            return _measure(_Trials(model, loss, arguments, seed), groups)
    finally:
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad


def _measure(trials: "_Trials", groups: int) -> Measurement:
    flops = trials.flops()
    layers = list(dict.fromkeys(layer for layer, _ in flops))
    weights = _weights_of(trials.model, layers)

    # The error of a weight's gradient goes no further, so one pass tells all of those apart. Attention has no weight.
    damage: dict[LayerPass, float] = {}
    if trained := [layer for layer in layers if weights[layer] and (layer, "weight_gradient") in flops]:
        errors = trials.errors(trained, "weight_gradient")
        own = {layer: sum(errors.get(weight, 0) for weight in weights[layer]) for layer in trained}
        damage = _divided(sum(errors.values()), own, "weight_gradient")

    leverage = trials.leverage({layer: weights[layer] for layer in layers if weights[layer]})
    typical = median(leverage.values() or [1])
    expected = {layer: leverage.get(layer, typical) ** _TRUST for layer in layers}
    grouped: set[str] = set()
    for which in PASSES:
        unknown = [layer for layer in layers if (layer, which) in flops and (layer, which) not in damage]
        for group in _grouped({layer: expected[layer] for layer in unknown}, groups):
            total = sum(trials.errors(group, which).values())
            damage |= _divided(total, {layer: expected[layer] for layer in group}, which)
            grouped.update(group if len(group) > 1 else ())
    return Measurement({matmul: damage[matmul] for matmul in flops}, flops, grouped, trials.high)


def _divided(total: float, parts: Mapping[str, float], which: str) -> dict[LayerPass, float]:
    whole = sum(parts.values())
    is_telling = 0 < whole < math.inf
    return {(layer, which): total * part / whole if is_telling else total / len(parts) for layer, part in parts.items()}


def _grouped(expected: Mapping[str, float], count: int) -> list[list[str]]:
    """A third of the groups are the most suspect layers, alone. The others are neighbours, of equal expected damage."""
    if len(expected) <= count:
        return [[layer] for layer in expected]
    alone = sorted(expected, key=lambda layer: -expected[layer])[: count // 3]
    groups = [[layer for layer in expected if layer not in alone]]
    while len(alone) + len(groups) < count:
        heaviest = max(
            (group for group in groups if group[1:]), key=lambda group: sum(map(expected.__getitem__, group))
        )
        sums = list(accumulate(expected[layer] for layer in heaviest))
        cut = min(range(1, len(heaviest)), key=lambda cut: abs(sums[cut - 1] - sums[-1] / 2))
        groups.remove(heaviest)
        groups += [heaviest[:cut], heaviest[cut:]]
    return [*([layer] for layer in alone), *groups]


def _weights_of(model: nn.Module, layers: Iterable[str]) -> dict[str, list[Tensor]]:
    """The parameters that each layer's weight is, or is computed from."""
    owned: dict[str, list[Tensor]] = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.ndim > 1 and weight.is_floating_point():
            owned[re.sub(r"(^|\.)parametrizations\..*|(^|[._])weight(_[a-z]+)?$", "", name)].append(weight)
    return {layer: owned[layer] for layer in layers}


class _Trials:
    """Passes over one batch with the same random numbers, each with some matmuls quantised."""

    def __init__(self, model: nn.Module, loss: Callable[[], Tensor], arguments: Mapping[str, Any], seed: int) -> None:
        self.model = model
        self._loss = loss
        self._arguments = arguments
        self._seed = seed
        self.high = "fp32"
        with nn.modules.module.register_module_forward_pre_hook(self._note_bf16):
            self._exact = self._gradients()
        self._scales = _error_scales(model, self._exact)

    def _note_bf16(self, module: nn.Module, _args: Any) -> None:
        for weight in module.parameters(recurse=False):
            if (autocast_dtype(weight.device) or weight.dtype) == torch.bfloat16:
                self.high = "bf16"

    def _gradients(self) -> dict[Tensor, Tensor]:
        self._reseed()
        self.model.zero_grad()
        with preserved(self.model, parameters=True):
            loss = self._loss()
            if not loss.requires_grad:
                raise UserError("The loss has no gradient. Compute it from the model's output, without detaching that.")
            loss.backward()
        return {weight: weight.grad.to_dense() for weight in self.model.parameters() if weight.grad is not None}

    def _reseed(self) -> None:
        torch.manual_seed(self._seed)
        seed_host(self._seed)

    @contextmanager
    def _quantized(self, **changed: Any) -> Iterator[None]:
        self._reseed()  # for stochastic rounding
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Most weights")  # the coverage will tell
            quantize(self.model, **{**self._arguments, **changed})
        try:
            yield
        finally:
            unquantize(self.model)

    def flops(self) -> dict[LayerPass, float]:
        with self._quantized(), health(self.model) as found:
            self._gradients()
        return {matmul: share for matmul, share in found.measured.low.items() if share > 0}

    def errors(self, layers: Sequence[str], which: str) -> dict[Tensor, float]:
        """Each parameter's part of the damage, when this matmul is quantised in these layers."""
        others = {"precision": self.high, "passes": [name for name in PASSES if name != which]}
        with self._quantized(include=[*map(glob.escape, layers)], exclude=[], convolutions=True, rules=[others]):
            grads = self._gradients()
        nothing = torch.zeros(())
        errors = {
            weight: scale * _square(grads.get(weight, nothing) - self._exact.get(weight, nothing))
            for weight, scale in self._scales.items()
        }
        return {weight: error if math.isfinite(error) else math.inf for weight, error in errors.items()}

    def leverage(self, weights: Mapping[str, Sequence[Tensor]]) -> dict[str, float]:
        """How much the loss would vary if each layer's weights, frozen or not, had noise of their own size."""
        frozen = [weight for own in weights.values() for weight in own if not weight.requires_grad]
        for weight in frozen:
            weight.requires_grad_(True)
        try:
            grads = self._gradients() if frozen else self._exact
        finally:
            for weight in frozen:
                weight.requires_grad_(False)
        return {
            layer: sum(_square(grads[weight]) * _square(weight) / weight.numel() for weight in own if weight in grads)
            for layer, own in weights.items()
        }


def _error_scales(model: nn.Module, exact: Mapping[Tensor, Tensor]) -> dict[Tensor, float]:
    """What makes each squared error relative to its module's gradient, as Adam sees it, and their sum a mean."""
    modules = {weight: name.rpartition(".")[0] for name, weight in model.named_parameters() if weight.requires_grad}
    sizes: Counter[str] = Counter()
    signal: dict[str, float] = defaultdict(float)
    for weight, module in modules.items():
        sizes[module] += weight.numel()
        signal[module] += _square(exact[weight]) if weight in exact else 0
    if not 0 < sum(signal.values()) < math.inf:
        found = "zero" if sum(signal.values()) == 0 else "not finite"
        raise UserError(f"The gradient is {found} before anything is quantised. Check the loss and the batches.")
    floor = _NEGLIGIBLE * sum(signal.values()) / sizes.total()
    return {
        weight: sizes[module] / sizes.total() / max(signal[module], floor * sizes[module])
        for weight, module in modules.items()
    }


def _square(tensor: Tensor) -> float:
    wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).flatten()
    return float(torch.vdot(wide, wide).real)
