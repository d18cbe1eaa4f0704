"""Coverage: the share of the FLOPs of a model's weight matmuls and convolutions that runs in the low precision.

It is measured below the modules, on the operations that torch really runs, so no path round a layer can hide.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lockstep.core.torch_private import TorchDispatchMode, is_in_backward, pytree
from lockstep.precision.layer_names import ATTENTION, owner_name

MOST_MISSED = 0.1  # of the FLOPs; beyond it, a result says little about its precision
_NAMED = 5  # of the layers that were missed
_FIRST_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}  # among the args
_INDEXING = {"index", "index_select", "gather"}
# Each of these multiplies every token of its first argument with each of its matrices.
_FUSED = {"mkldnn_rnn_layer", "_cudnn_rnn", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"}

LayerPass = tuple[str, str]  # a layer's name, and one of `PASSES`


@dataclass(frozen=True)
class Coverage:
    """Each mapping holds shares of all the FLOPs."""

    layers: Mapping[str, float]
    low: Mapping[LayerPass, float]  # what ran quantised
    missed_by_layer: Mapping[str, float]  # what did not, and was not spared on purpose; the largest first
    attention: float = 0.0  # the share of its own matmuls, were they among all the FLOPs
    with_attention: bool = False  # whether they are

    @property
    def share(self) -> float:
        return round(sum(self.low.values(), 0.0), 12)

    @property
    def missed(self) -> float:
        return round(sum(self.missed_by_layer.values(), 0.0), 12)

    def left(self) -> dict[str, float]:
        """Each layer's share in high precision, be it spared or missed; the largest first."""
        shares = dict(self.layers)
        for (name, _), share in self.low.items():
            shares[name] -= share
        return _largest_first(shares)

    def summary(self) -> dict[str, Any]:
        """What summary.json and parity.json say."""
        layers = list(self.missed_by_layer)[:_NAMED]
        shares = {"coverage": self.share, "missed": self.missed, "missed_layers": layers}
        return shares | {"attention_share": self.attention, "attention": self.with_attention, "warning": self.warning()}

    def warning(self) -> str | None:
        is_left = any(map(_is_attention, self.missed_by_layer)) or not self.attention
        if self.with_attention and is_left and not any(_is_attention(name) for name, _ in self.low):
            return (
                "Attention was to be quantised, and no converted module called scaled_dot_product_attention. Make it "
                "do so, as attn_implementation=sdpa does in transformers, or turn attention off."
            )
        if self.missed <= MOST_MISSED:
            return None if self.share else "Nothing ran in the low precision, so the result says nothing about it."
        layers = [f"{name or 'the model'} ({share:.0%})" for name, share in self.missed_by_layer.items()]
        return (
            f"The low precision missed {self.missed:.1%} of the weight matmuls' and convolutions' FLOPs, so the result "
            f"says little about it: {', '.join(layers[:_NAMED])}."
        )


@dataclass(frozen=True)
class Counted:
    """The FLOPs of the matmuls that ran."""

    calls: Counter[str] = field(default_factory=Counter)  # of the converted layers; of a stack, its busiest expert's
    converted: Counter[LayerPass] = field(default_factory=Counter)
    others: Counter[LayerPass] = field(default_factory=Counter)

    def coverage(self, low_shares: Mapping[LayerPass, float]) -> Coverage:
        """`low_shares` says how much of a matmul was meant to be quantised: all of it, unless it is listed."""
        with_attention = any(_is_attention(name) for name, _ in low_shares)
        everything = self.converted + self.others
        attention = Counter({matmul: flops for matmul, flops in everything.items() if _is_attention(matmul[0])})
        others = self.others if with_attention else self.others - attention
        ran = self.converted + others
        total = ran.total()
        low = {matmul: flops * low_shares[matmul] / total for matmul, flops in self.converted.items()}
        missed = _by_layer({matmul: flops * low_shares.get(matmul, 1) for matmul, flops in others.items()}, total)
        share = round(attention.total() / (everything.total() or 1), 12)
        return Coverage(_by_layer(ran, total), low, _largest_first(missed), share, with_attention)

    def forward_only(self) -> "Counted":
        parts = ({key: n for key, n in of.items() if key[1] == "forward"} for of in (self.converted, self.others))
        return Counted(self.calls, *map(Counter, parts))


def _is_attention(name: str) -> bool:
    return name.endswith(ATTENTION)


def _by_layer(flops: Mapping[LayerPass, float], total: int) -> dict[str, float]:
    sums: dict[str, float] = {}
    for (name, _), count in flops.items():
        sums[name] = sums.get(name, 0) + count
    return {name: count / total for name, count in sums.items()}


def _largest_first(shares: Mapping[str, float]) -> dict[str, float]:
    return {name: round(share, 12) for name, share in sorted(shares.items(), key=lambda of: -of[1]) if share > 1e-9}


class FlopMeter(TorchDispatchMode):
    """Follows what is computed from weights alone, and counts the matmuls in which that meets anything else.

    The matmuls for a gradient count when a backward pass reaches the result of the forward one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counted = Counted()
        self._origins = WeakTensorKeyDictionary()  # a layer's name, or None for a constant; all else is data
        self._running: list[str] = []  # the modules that have been called, and have not returned
        self._calls: Counter[tuple[str, int]] = Counter()  # by layer and expert
        self._products: Counter[str] = Counter()  # attention's matmuls so far, in each module's last call
        self._paused = False
        # Results that get their place in autograd's graph only once this mode has returned them.
        self._unhooked: list[tuple[Tensor, partial[None]]] = []

    @contextmanager
    def measuring(self, model: nn.Module, part: nn.Module) -> Iterator[None]:
        """Count in all of `model`. The layers of its quantised `part` have their names within that."""
        paths = {module: path for of in (model, part) for path, module in of.named_modules()}
        torch.clear_autocast_cache()  # whose copies of the weights would pass for data
        with ExitStack() as stack:
            for module, path in paths.items():
                self._label(path, module)
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path)))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around a converted layer's matmul, whose own operations do not count."""
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused

    def add_converted(self, name: str, expert: int, x: Tensor, weight: Tensor, result: Tensor) -> None:
        if not is_in_backward():
            self._calls[name, expert] += 1
            self.counted.calls[name] = max(self.counted.calls[name], self._calls[name, expert])
        self._add(self.counted.converted, name, 2 * x.numel() * weight.shape[-2], x, weight, result)

    def _add(self, to: Counter[LayerPass], name: str, flops: int, x: Tensor, weight: Tensor, result: Tensor) -> None:
        self._products[name.rpartition(".")[0]] += _is_attention(name)
        if not is_in_backward():  # where a checkpointed block only repeats it
            to[name, "forward"] += flops
        if torch.is_grad_enabled():
            needed = {"input_gradient": x.requires_grad, "weight_gradient": weight.requires_grad}
            gradients = {(name, which): flops for which, is_needed in needed.items() if is_needed}
            self._unhooked.append((result, partial(_count_gradients, to, gradients)))

    def _label(self, path: str, module: nn.Module) -> None:
        constants = [*module.buffers(recurse=False), *(v for v in vars(module).values() if isinstance(v, Tensor))]
        is_part_of_a_weight = ".parametrizations." in f".{path}"
        for tensor in constants:
            if tensor.grad_fn is None:  # one that has a history is a weight which a hook has derived
                self._origins[tensor] = owner_name(module, path, "weight") if is_part_of_a_weight else None
        for attribute, weight in module.named_parameters(recurse=False):
            self._origins[weight] = owner_name(module, path, attribute)

    def _enter(self, path: str, module: nn.Module, _args: Any) -> None:
        self._label(path, module)  # again, since a weight may be tied, or have just been gathered from its shards
        self._running.append(path)
        self._products[path] = 0

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        while self._unhooked:
            result, hook = self._unhooked.pop()
            if result.grad_fn:
                result.grad_fn.register_hook(hook)
        if is_in_backward() and not torch.is_grad_enabled():
            return func(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        if torch.is_inference_mode_enabled() and not any(tensor.is_nested for tensor in inputs):
            with self:  # there, `linear` and its like arrive in one piece
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        operation = func.overloadpacket.__name__
        if operation in _INDEXING and self._is_weight(args[0]) and args[0].ndim > 2:
            inputs = [args[0]]  # the experts that the data has picked are still weights
        inputs = [tensor for tensor in inputs if tensor.ndim]
        is_data = any(tensor not in self._origins for tensor in inputs) or not (inputs or self._running)
        matmuls = [] if self._paused else self._matmuls(func, args, result)
        for x, weight, flops in matmuls:
            self._add(self.counted.others, self._origins[weight], flops, x, weight, _tensors(result)[0])
        for x, other, flops in self._attention(operation, args, result) if self._running and not self._paused else ():
            product = f"{self._running[-1]}.{ATTENTION[self._products[self._running[-1]] % 2]}".lstrip(".")
            self._add(self.counted.others, product, flops, x, other, _tensors(result)[0])
        if self._paused or operation == "embedding" or matmuls or is_data:
            for tensor in _tensors(result):
                if not isinstance(tensor, nn.Parameter):  # which an optimizer has updated in place
                    self._origins.pop(tensor, None)
        else:
            name = next((self._origins[tensor] for tensor in inputs if self._is_weight(tensor)), None)
            self._origins.update(dict.fromkeys(_tensors(result), name))
        return result

    def _matmuls(self, func: Any, args: Any, result: Any) -> list[tuple[Tensor, Tensor, int]]:
        """Where an operation multiplies data by a weight: the two, and the FLOPs. A product of weights is no layer."""
        operation = func.overloadpacket.__name__
        if operation in _FIRST_FACTOR:
            factors = args[_FIRST_FACTOR[operation] :][:2]
            x, weight = sorted(factors, key=self._is_weight)
            is_layer = self._is_weight(weight) and not self._is_weight(x)
            return [(x, weight, 2 * result.numel() * factors[0].shape[-1])] if is_layer else []
        if operation in ("convolution", "_convolution") and self._is_weight(args[1]):
            x, weight, transposed = args[0], args[1], args[6]
            return [(x, weight, 2 * (x if transposed else result).numel() * weight.numel() // len(weight))]
        # Another library's operator, such as one for stacked experts, is taken to multiply each token with one matrix.
        is_foreign = func.namespace != "aten" and _tensors(result)
        if (operation in _FUSED or is_foreign) and args and isinstance(x := args[0], Tensor) and x not in self._origins:
            weights = [each for each in _tensors(args) if self._is_weight(each) and each.ndim > 1 and x.ndim > 1]
            return [(x, w, 2 * x.numel() // x.size(-1) * w.shape[-2] * w.shape[-1]) for w in weights]
        return []

    def _attention(self, operation: str, args: Any, result: Any) -> list[tuple[Tensor, Tensor, int]]:
        """The same for a fused attention's two matmuls, and for any batched matmul of data with data."""
        if operation.startswith("_scaled_dot_product") and not args[0].is_nested:
            query, key, value = args[:3]
            pairs = query.numel() // query.shape[-1] * key.shape[-2]
            return [(query, each, 2 * pairs * each.shape[-1]) for each in (key, value)]
        if operation in ("bmm", "baddbmm"):
            left, right = args[_FIRST_FACTOR[operation] :][:2]
            is_of_data = left not in self._origins and right not in self._origins and left.shape[-1] > 1
            return [(left, right, 2 * result.numel() * left.shape[-1])] if is_of_data else []
        return []

    def _is_weight(self, tensor: Tensor) -> bool:
        return self._origins.get(tensor) is not None


def _count_gradients(counter: Counter[LayerPass], flops: Mapping[LayerPass, int], *_: Any) -> None:
    counter.update(flops)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
