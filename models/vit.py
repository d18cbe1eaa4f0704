"""The vision transformer (Dosovitskiy et al., 2021), with pre-norm blocks. Its weights have timm's names."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lockstep.models.layers import ACTIVATIONS, NORMS


class PatchEmbedding(nn.Module):
    """Turns an image into tokens. A backbone's stages each halve the image first, and its features are patched."""

    def __init__(self, input_shape: Sequence[int], patch: int, width: int, backbone: Sequence[int]) -> None:
        super().__init__()
        channels, *sides = input_shape
        self.backbone = nn.Sequential()
        for stage in backbone:
            convolution = nn.Conv2d(channels, stage, 3, stride=2, padding=1, bias=False)
            self.backbone.append(nn.Sequential(convolution, nn.BatchNorm2d(stage), nn.ReLU()))
            channels = stage
            sides = [(side + 1) // 2 for side in sides]
        self.proj = nn.Conv2d(channels, width, patch, stride=patch)
        self.tokens = (sides[0] // patch) * (sides[1] // patch)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(self.backbone(images)).flatten(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qkv_bias: bool, scale: float | None, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.scale = scale
        self.dropout = dropout
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, wanted: int | None = None) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        dropout = self.dropout if self.training else 0.0
        scaling: dict[str, Any] = {} if self.scale is None else {"scale": self.scale}  # torch 2.0 has no such argument
        x = F.scaled_dot_product_attention(q[:, :, :wanted], k, v, dropout_p=dropout, **scaling)
        return self.proj(x.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, attention: Attention, mlp: nn.Module, norm: str, dropout: float, drop_path: float) -> None:
        super().__init__()
        width = attention.proj.out_features
        self.norm1 = NORMS[norm](width)
        self.attn = attention
        self.norm2 = NORMS[norm](width)
        self.mlp = mlp
        self.dropout = dropout
        self.drop_path = drop_path

    def forward(self, x: Tensor, wanted: int | None = None) -> Tensor:
        """The first `wanted` tokens of the output, or all of them."""
        x = x[:, :wanted] + self._drop(self.attn(self.norm1(x), wanted))
        return x + self._drop(self.mlp(self.norm2(x)))

    def _drop(self, branch: Tensor) -> Tensor:
        """Dropout, then stochastic depth (Huang et al., 2016), which drops the whole branch for some samples."""
        if self.training and self.dropout:
            branch = F.dropout(branch, self.dropout)
        if self.training and self.drop_path:
            branch = branch * F.dropout(torch.ones_like(branch[:, :1, :1]), self.drop_path)
        return branch


class ViT(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        patch: int = 2,
        width: int = 32,
        depth: int = 4,
        heads: int = 2,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        attention_scale: float | None = None,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        drop_path: float = 0.0,
        activation: str = "gelu_tanh",
        norm: str = "layer",
        backbone: Sequence[int] = (),
        checkpointing: bool = False,
        head: bool = True,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.checkpointing = checkpointing
        self.recompute = partial(checkpoint, use_reentrant=False)  # TransformerEngine puts its own here
        self.patch_embed = PatchEmbedding(input_shape, patch, width, backbone)
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + self.patch_embed.tokens, width))
        self.blocks = nn.ModuleList()
        hidden = int(width * mlp_ratio)
        for index in range(depth):
            attention = Attention(width, heads, qkv_bias, attention_scale, attention_dropout)
            mlp = OrderedDict(
                fc1=nn.Linear(width, hidden),
                act=ACTIVATIONS[activation](),
                drop=nn.Dropout(dropout),
                fc2=nn.Linear(hidden, width),
            )
            self.blocks.append(
                Block(attention, nn.Sequential(mlp), norm, dropout, drop_path * index / max(1, depth - 1))
            )
        self.norm = NORMS[norm](width)
        self.head = nn.Linear(width, num_classes) if head else nn.Identity()

        linears = [module for module in self.modules() if isinstance(module, nn.Linear)]
        for weight in (self.cls_token, self.pos_embed, *(linear.weight for linear in linears)):
            nn.init.trunc_normal_(weight, std=0.02)
        for linear in linears:
            if linear.bias is not None:
                nn.init.zeros_(linear.bias)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patch_embed(images)
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], dim=1) + self.pos_embed
        x = F.dropout(x, self.dropout, self.training)
        recompute = self.checkpointing and torch.is_grad_enabled()
        for number, block in enumerate(self.blocks, 1):
            wanted = 1 if number == len(self.blocks) else None  # the head reads only the class token
            x = self.recompute(block, x, wanted) if recompute else block(x, wanted)
        return self.head(self.norm(x[:, 0]))
