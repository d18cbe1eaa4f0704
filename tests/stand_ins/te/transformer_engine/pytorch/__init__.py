from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint as torch_checkpoint

from transformer_engine.pytorch.module import Base, Linear
from transformer_engine.pytorch.quantization import FP8GlobalStateManager, autocast

_ACTIVATIONS = {"gelu": partial(F.gelu, approximate="tanh"), "relu": F.relu, "silu": F.silu}


def is_fp8_available(return_reason=False):
    return (True, "") if return_reason else True


is_mxfp8_available = is_fp8_available


def checkpoint(function, *args, use_reentrant=True):
    if isinstance(function, nn.Module) and not any(isinstance(module, Base) for module in function.modules()):
        return torch_checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant)
    recipe = FP8GlobalStateManager.recipe
    scales = [
        (m.fp8_meta["scaling_fwd"], m.fp8_meta["scaling_fwd"].scale.clone()) for m in FP8GlobalStateManager.delayed
    ]

    @contextmanager
    def as_before():
        for state, scale in scales:
            state.scale.copy_(scale)
        with autocast(recipe is not None, recipe=recipe):
            yield

    return torch_checkpoint.checkpoint(
        function, *args, use_reentrant=use_reentrant, context_fn=lambda: (nullcontext(), as_before())
    )


class TransformerLayer(nn.Module):
    def __init__(
        self,
        hidden_size,
        ffn_hidden_size,
        num_attention_heads,
        *,
        layernorm_epsilon=1e-5,
        hidden_dropout=0.1,
        attention_dropout=0.1,
        self_attn_mask_type="causal",
        drop_path_rate=0.0,
        fuse_qkv_params=False,
        qkv_weight_interleaved=True,
        activation="gelu",
        normalization="LayerNorm",
        device="cuda",
        attn_input_format="sbhd",
    ):
        super().__init__()
        assert fuse_qkv_params, "the stand-in has no separate query, key and value weights"
        self.heads, self.eps, self.activation = num_attention_heads, layernorm_epsilon, _ACTIVATIONS[activation]
        self.hidden_dropout, self.attention_dropout, self.drop_path = hidden_dropout, attention_dropout, drop_path_rate
        self.causal = {"causal": True, "no_mask": False}[self_attn_mask_type]
        self.interleaved, self.batch_axis = qkv_weight_interleaved, attn_input_format.index("b")
        h, f = hidden_size, ffn_hidden_size
        norm = {"layer_norm_weight": (h,), "layer_norm_bias": {"LayerNorm": (h,), "RMSNorm": None}[normalization]}
        self.self_attention = nn.ModuleDict(
            {"layernorm_qkv": Base(**norm, weight=(3 * h, h), bias=(3 * h,)), "proj": Linear(h, h, device=device)}
        )
        self.layernorm_mlp = Base(**norm, fc1_weight=(f, h), fc1_bias=(f,), fc2_weight=(h, f), fc2_bias=(h,))

    def forward(self, hidden_states):
        x, qkv, mlp = hidden_states, self.self_attention.layernorm_qkv, self.layernorm_mlp
        mixed = qkv._linear(qkv._norm(x, self.eps), qkv.weight, qkv.bias).transpose(0, self.batch_axis)
        if self.interleaved:
            parts = mixed.unflatten(-1, (self.heads, 3, -1)).unbind(3)
        else:
            parts = mixed.unflatten(-1, (3, self.heads, -1)).unbind(2)
        context = F.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in parts),
            dropout_p=self.attention_dropout * self.training,
            is_causal=self.causal,
        )
        x = x + self._drop(self.self_attention.proj(context.transpose(1, 2).flatten(2).transpose(0, self.batch_axis)))
        hidden = self.activation(mlp._linear(mlp._norm(x, self.eps), mlp.fc1_weight, mlp.fc1_bias))
        return x + self._drop(mlp._linear(hidden, mlp.fc2_weight, mlp.fc2_bias, gemm=1))

    def _drop(self, branch):
        kept = F.dropout(torch.ones(len(branch), 1, 1), self.drop_path, self.training)
        return F.dropout(branch, self.hidden_dropout, self.training) * kept
