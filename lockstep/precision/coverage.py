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

LOW_COVERAGE = 0.5
_FIRST_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}  # among the args
_INDEXING = {"index", "index_select", "gather"}
# Each of these multiplies every token of its first argument with each of its matrices.
_FUSED = {"mkldnn_rnn_layer", "_cudnn_rnn", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"}


@dataclass(frozen=True)
class Coverage:
    flops: Mapping[str, float]  # of the forward pass, by layer
    low: Mapping[str, float]  # those of them that count as quantised

    @property
    def share(self) -> float:
        return sum(self.low.values()) / max(sum(self.flops.values()), 1)

    def left(self) -> dict[str, float]:
        """Each layer's FLOPs in high precision, as a share of all; the largest first."""
        total = sum(self.flops.values())
        shares = Counter({name: (flops - self.low.get(name, 0)) / total for name, flops in self.flops.items()})
        return {name: share for name, share in shares.most_common() if share > 1e-9}

    def warning(self) -> str | None:
        if self.share >= LOW_COVERAGE:
            return None
        largest = ", ".join(f"{name or 'the model'} ({share:.0%})" for name, share in list(self.left().items())[:5])
        return (
            f"Only {self.share:.1%} of the weight matmuls' and convolutions' FLOPs run in the low precision, so the "
            f"result says little about it. The largest layers left: {largest}."
        )


@dataclass(frozen=True)
class Counted:
    """What forward passes ran, by layer."""

    calls: Counter[str] = field(default_factory=Counter)  # of the converted layers
    converted: Counter[str] = field(default_factory=Counter)  # their FLOPs
    others: Counter[str] = field(default_factory=Counter)

    def coverage(self, low_shares: Mapping[str, float]) -> Coverage:
        """`low_shares` says of each converted layer how much of its three matmuls its rules leave quantised."""
        low = {name: flops * low_shares[name] for name, flops in self.converted.items()}
        return Coverage(self.converted + self.others, low)


class FlopMeter(TorchDispatchMode):
    """Follows what is computed from weights alone, and counts the matmuls in which that meets anything else."""

    def __init__(self) -> None:
        super().__init__()
        self.counted = Counted()
        self._origins = WeakTensorKeyDictionary()  # a layer's name, or None for a constant; all else is data
        self._depth = 0  # of the calls of the model's modules
        self._paused = False

    @contextmanager
    def measuring(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module in model.named_modules():
                self._label(path, module)
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path)))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            yield

    @contextmanager
    def converted(self, name: str, flops: int) -> Iterator[None]:
        """Around a converted layer's matmul, whose own operations do not count."""
        if not is_in_backward():
            self.counted.calls[name] += 1
            self.counted.converted[name] += flops
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _label(self, path: str, module: nn.Module) -> None:
        name, _, below = f".{path}".partition(".parametrizations.")
        constants = [*module.buffers(recurse=False), *(v for v in vars(module).values() if isinstance(v, Tensor))]
        for tensor in constants:
            if tensor.grad_fn is None:  # one that has a history is a weight which a hook has derived
                self._origins[tensor] = name[1:] if below else None
        self._origins.update(dict.fromkeys(module.parameters(recurse=False), name[1:]))

    def _enter(self, path: str, module: nn.Module, _args: Any) -> None:
        self._label(path, module)  # again, since a weight may be tied, or have just been gathered from its shards
        self._depth += 1

    def _leave(self, *_: Any) -> None:
        self._depth -= 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_in_backward():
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
        is_data = any(tensor not in self._origins for tensor in inputs) or not (inputs or self._depth)
        if self._paused or operation == "embedding" or self._count(operation, args, result) or is_data:
            for tensor in _tensors(result):
                if not isinstance(tensor, nn.Parameter):  # which an optimizer has updated in place
                    self._origins.pop(tensor, None)
        else:
            name = next((self._origins[tensor] for tensor in inputs if self._is_weight(tensor)), None)
            self._origins.update(dict.fromkeys(_tensors(result), name))
        return result

    def _count(self, operation: str, args: Any, result: Any) -> bool:
        """Whether this multiplies data by a weight. A product of weights, as in a parametrisation, is no layer."""
        if operation in _FIRST_FACTOR:
            factors = args[_FIRST_FACTOR[operation] :][:2]
            own = list(filter(self._is_weight, factors))
            flops = [(own[0], 2 * result.numel() * factors[0].shape[-1])] if len(own) == 1 else []
        elif operation in ("convolution", "_convolution") and self._is_weight(args[1]):
            input = args[0]
            weight = args[1]
            transposed = args[6]
            flops = [(weight, 2 * (input if transposed else result).numel() * weight.numel() // len(weight))]
        elif operation in _FUSED:
            tokens = args[0].numel() // args[0].size(-1)
            weights = filter(self._is_weight, _tensors(args))
            flops = [(weight, 2 * tokens * weight.numel()) for weight in weights if weight.ndim == 2]
        else:
            return False
        for weight, count in flops:
            self.counted.others[self._origins[weight]] += count
        return bool(flops)

    def _is_weight(self, tensor: Tensor) -> bool:
        return self._origins.get(tensor) is not None


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
