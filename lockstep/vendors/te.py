"""NVIDIA's TransformerEngine in place of our quantised matmuls.

Its modules stay outside the model, and are called with our tensors. So the weights keep their names, and its pickled
extra state is never stored. Delayed scales stay ours too: they are written into it before each pass, and the amaxes
that it saw come back as the probe's gradient.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from lockstep.core.errors import UserError
from lockstep.precision.casts import DELAYED, NO_HISTORY, TENSOR, Cast
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.formats import E5M2
from lockstep.precision.layer import QuantizedLayer
from lockstep.precision.policy import Scope
from lockstep.precision.recipes import GRADIENT, INPUT, MX_BLOCK, Recipe, casts_of
from lockstep.vendors.installation import starting, unavailable

DEVICE_TYPE = "cuda"
_ACTIVATIONS = {"gelu_tanh": "gelu", "relu": "relu", "silu": "silu"}
_NORMS = {"layer": "LayerNorm", "rms": "RMSNorm"}
_LINEARS = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
_NAMES = {  # what comes before "weight" and "bias" in a TransformerLayer, for each part of a block
    "norm1": "self_attention.layernorm_qkv.layer_norm_",
    "attn.qkv": "self_attention.layernorm_qkv.",
    "attn.proj": "self_attention.proj.",
    "norm2": "layernorm_mlp.layer_norm_",
    "mlp.fc1": "layernorm_mlp.fc1_",
    "mlp.fc2": "layernorm_mlp.fc2_",
}


@dataclass(frozen=True)
class Blocks:
    """The class of the ViT's blocks, and the choices that they were built with."""

    kind: type[nn.Module]
    activation: str
    norm: str


def take_over(recipe: Recipe, device: torch.device, blocks: Blocks | None) -> Callable[..., Scope]:
    """A `Precision.takeover`, if TransformerEngine can run this recipe here."""
    cast = dict(casts_of(recipe))[GRADIENT]  # the config allows only recipes that this one cast tells apart
    with starting("TransformerEngine"):
        import transformer_engine.pytorch as te
        from transformer_engine.common import recipe as recipes

        if device.type != DEVICE_TYPE:
            raise unavailable("TransformerEngine", f"the device is {device}")
        check = te.is_fp8_available if cast.block == TENSOR else te.is_mxfp8_available
        available, reason = check(return_reason=True)
        if not available:
            raise unavailable("TransformerEngine", reason)
    constructor = {
        DELAYED: partial(recipes.DelayedScaling, reduce_amax=False),  # margin, window and ranks are History's
        "exact": recipes.Float8CurrentScaling,
        "mx_ceil": recipes.MXFP8BlockScaling,
    }[str(cast.scale)]
    theirs = constructor(fp8_format=recipes.Format.HYBRID if cast.format == E5M2 else recipes.Format.E4M3)
    return partial(_Takeover, te, theirs, cast, device, blocks)


class _Matmuls(NamedTuple):
    """A TransformerEngine module, and our layers whose matmuls it computes, in its order.

    For each matmul it keeps forward scales for input, weight and output, and backward ones for the two gradients.
    """

    module: Any
    layers: Sequence[QuantizedLayer]

    def write(self, scales: Tensor) -> None:
        self.module.init_fp8_metadata(num_gemms=len(self.layers))
        forward, backward = self.module.fp8_meta["scaling_fwd"], self.module.fp8_meta["scaling_bwd"]
        own = torch.stack([scales[layer.index] for layer in self.layers])
        own = own.masked_fill(own == NO_HISTORY, 1)
        forward.scale.view(-1, 3)[:, :GRADIENT] = own[:, :GRADIENT]
        backward.scale.view(-1, 2)[:, 0] = own[:, GRADIENT]
        forward.amax_history.zero_()
        backward.amax_history.zero_()

    def amaxes(self) -> Tensor:
        """Read the amaxes since `write`, as [layers, roles, 1], wherever its history has rolled them to."""
        forward, backward = (self.module.fp8_meta[key].amax_history.amax(0) for key in ("scaling_fwd", "scaling_bwd"))
        return torch.cat([forward.view(-1, 3)[:, :GRADIENT], backward.view(-1, 2)[:, :1]], 1)[..., None]


class _ReadAmaxes(torch.autograd.Function):
    """Returns amaxes as the probes' gradients. It comes before their module, so its backward runs after theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matmuls: Sequence[_Matmuls], *probes: Tensor) -> Tensor:
        ctx.matmuls = matmuls
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return g, None, *(amax for each in ctx.matmuls for amax in each.amaxes())


class _Takeover:
    """A block whose four linear layers are all converted becomes a TransformerLayer, and any other layer a Linear."""

    def __init__(
        self,
        te: Any,
        their_recipe: Any,
        cast: Cast,
        device: torch.device,
        blocks: Blocks | None,
        model: nn.Module,
        layers: Mapping[str, QuantizedLayer],
        capture: bool,
    ) -> None:
        self._te = te
        self._recipe = their_recipe
        self._device = device
        self._delayed = cast.scale == DELAYED
        self._multiple = 16 if cast.block == TENSOR else MX_BLOCK
        self._matmuls: list[_Matmuls] = []
        left = dict(layers)
        for name, block in model.named_modules():
            paths = [f"{name}.{linear}" for linear in _LINEARS]
            if blocks and isinstance(block, blocks.kind) and all(path in left for path in paths):
                self._take_block(block, blocks, [left.pop(path) for path in paths], capture)
        for layer in left.values():
            self._take_linear(layer)
        if blocks:
            # Given a module in which it finds none of its own, te.checkpoint would fall back to torch's.
            model.recompute = lambda block, *args: te.checkpoint(partial(block), *args, use_reentrant=False)  # type: ignore[assignment]

    @contextmanager
    def __call__(self, operands: QuantizerInputs) -> Iterator[None]:
        with self._te.autocast(enabled=not _diagnoses(operands), recipe=self._recipe):
            if self._delayed and not _diagnoses(operands):
                for each in self._matmuls:
                    each.write(operands.scales)
            yield

    def _take_linear(self, layer: QuantizedLayer) -> None:
        ours: Any = layer.module
        inner, outer = (-size % self._multiple for size in (ours.in_features, ours.out_features))
        sizes = (ours.in_features + inner, ours.out_features + outer)
        theirs = self._te.Linear(*sizes, bias=ours.bias is not None, device=self._device)

        def forward(x: Tensor) -> Tensor:
            rows = x.reshape(-1, ours.in_features)
            tensors = {"weight": F.pad(ours.weight, (0, inner, 0, outer))}
            if ours.bias is not None:
                tensors["bias"] = F.pad(ours.bias, (0, outer))
            y = functional_call(theirs, tensors, (F.pad(rows, (0, inner, 0, -len(rows) % self._multiple)),))
            return y[: len(rows), : ours.out_features].reshape(*x.shape[:-1], -1).clone()

        self._replace(ours, theirs, forward, [_Matmuls(theirs, [layer])])

    def _take_block(self, ours: Any, blocks: Blocks, layers: Sequence[QuantizedLayer], capture: bool) -> None:
        qkv = ours.attn.qkv
        fc1 = ours.mlp.fc1
        if fc1.in_features % self._multiple or fc1.out_features % self._multiple:
            raise UserError(
                f"TransformerEngine needs a block's widths in multiples of {self._multiple}, not {fc1.in_features} and "
                f"{fc1.out_features}. Change model.width or model.mlp_ratio, or use precision.backend=auto."
            )
        theirs = self._te.TransformerLayer(
            fc1.in_features,
            fc1.out_features,
            ours.attn.heads,
            layernorm_epsilon=ours.norm1.eps,
            hidden_dropout=0.0,
            attention_dropout=0.0 if capture else ours.attn.dropout,
            drop_path_rate=0.0 if capture else ours.drop_path,
            self_attn_mask_type="no_mask",  # their default is causal, in an encoder too
            fuse_qkv_params=True,
            qkv_weight_interleaved=False,  # our rows are all queries, then all keys, then all values
            activation=_ACTIVATIONS[blocks.activation],
            normalization=_NORMS[blocks.norm],
            attn_input_format="bshd",  # which also makes stochastic depth drop samples, and not positions
            device=self._device,
        )

        def forward(x: Tensor, wanted: int | None = None) -> Tensor:
            tensors = {
                prefix + kind: tensor
                for part, prefix in _NAMES.items()
                for kind, tensor in ours.get_submodule(part).named_parameters()
            }
            if qkv.bias is None:  # they have all biases or none
                tensors[_NAMES["attn.qkv"] + "bias"] = tensors[_NAMES["attn.proj"] + "bias"].new_zeros(qkv.out_features)
            # Copies of a sample fill up the tokens. Zeros would leave the norm as its bias, and might move an amax.
            missing = -len(x) % (self._multiple // math.gcd(self._multiple, x.shape[1]))
            padded = torch.cat([x, x[:1].detach().expand(missing, -1, -1)])
            return functional_call(theirs, tensors, (padded,))[: len(x), :wanted]

        attention = theirs.self_attention
        modules = (attention.layernorm_qkv, attention.proj, theirs.layernorm_mlp)
        self._replace(ours, theirs, forward, list(map(_Matmuls, modules, (layers[:1], layers[1:2], layers[2:]))))

    def _replace(
        self, ours: nn.Module, theirs: nn.Module, forward: Callable[..., Tensor], matmuls: list[_Matmuls]
    ) -> None:
        from transformer_engine.pytorch.quantization import FP8GlobalStateManager

        self._matmuls += matmuls
        for unused in theirs.parameters():
            unused.data = unused.new_empty(0)
        layers = [layer for each in matmuls for layer in each.layers]
        emulated = ours.forward
        context = layers[0].context
        has_history = not self._delayed

        def replaced(x: Tensor, *args: Any) -> Tensor:
            nonlocal has_history
            if _diagnoses(context.operands):
                return emulated(x, *args)
            if not FP8GlobalStateManager.is_fp8_enabled():
                raise UserError(
                    "The model recomputes a layer with torch's checkpoint, which TransformerEngine would not do in "
                    "FP8. Turn that off, or use precision.backend=auto."
                )
            has_history = has_history or bool(context.operands.scales[layers[0].index, INPUT] != NO_HISTORY)
            if not has_history:  # their scales would start at 1, whatever the sizes of the tensors
                return emulated(x, *args)
            theirs.train(torch.is_grad_enabled())
            if context.operands.probe.shape[-1]:
                x = _ReadAmaxes.apply(x, matmuls, *(context.probe(layer.index) for layer in layers))
            return forward(x, *args)

        ours.forward = replaced


def _diagnoses(operands: QuantizerInputs) -> bool:
    """Whether this is the extra pass that reads more than amaxes, which only our emulation can."""
    return operands.probe.shape[-1] > 1
