"""A decoder-only transformer, after modded-nanogpt: rotary positions, QK-norm, squared ReLU, and no biases."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.core.torch_private import grouped_linear
from lockstep.tasks.language import with_auxiliary_loss

_EPS = 1e-6


def norm(x: Tensor) -> Tensor:
    """RMSNorm without a gain, which the next linear layer can learn."""
    if x.device.type == "cpu" and x.dtype == torch.float32:  # where torch's is not fused, and takes twice as long
        return x * ((x * x).sum(-1, keepdim=True) / x.shape[-1] + _EPS).rsqrt()
    return F.rms_norm(x, x.shape[-1:], eps=_EPS)


def rotate(x: Tensor) -> Tensor:
    """Rotary positions (Su et al., 2021) for [batch, tokens, heads, features], pairing the features' two halves."""
    tokens = x.shape[1]
    half = x.shape[-1] // 2
    frequencies = 10_000 ** (torch.arange(half, device=x.device) / -half)
    angles = torch.arange(tokens, device=x.device)[:, None, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.addcmul(x * torch.cat([cos, cos], -1), x.roll(half, -1), torch.cat([-sin, sin], -1))


def shift(x: Tensor, visible: Tensor | None) -> Tensor:
    """Token shift, as in RWKV (Peng et al., 2023): each token takes half of its features from the token before it."""
    own, passed_on = x.chunk(2, -1)
    received = F.pad(passed_on, (0, 0, 1, -1))
    if visible is not None:  # padding passes nothing on
        received = received * F.pad(visible[:, 0], (1, 0)).diagonal(dim1=1, dim2=2)[..., None]
    return torch.cat([own, received], -1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        qk, v = self.qkv(x).unflatten(-1, (3 * self.heads, -1)).split(2 * self.heads, 2)
        q, k = rotate(norm(qk)).to(v.dtype).chunk(2, 2)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        x = F.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None)
        return self.proj(x.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width, bias=False)
        self.fc2 = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x).relu().square())


class Mixture(nn.Module):
    """Each token goes through the `active` MLPs that its router rates highest. Together they are as wide as one MLP."""

    def __init__(self, width: int, experts: int, active: int) -> None:
        super().__init__()
        hidden = 8 * math.ceil(width / active / 2)  # a grouped matmul needs multiples of 8
        self.active = active
        self.router = nn.Linear(width, experts, bias=False)
        self.fc1 = nn.Parameter(torch.empty(experts, hidden, width).uniform_(-1, 1) / width**0.5)
        self.fc2 = nn.Parameter(torch.empty(experts, width, hidden).uniform_(-1, 1) / hidden**0.5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives DeepSeek-V2's balancing loss of each sequence, which is 1 if its tokens are spread evenly."""
        probabilities = self.router(x).float().softmax(-1)
        shares, chosen = probabilities.topk(self.active)
        taken = torch.zeros_like(probabilities).scatter(-1, chosen, 1.0)
        imbalance = (taken.mean(1) * probabilities.mean(1)).sum(-1) * len(self.fc1) / self.active

        order = chosen.flatten().argsort(stable=True)
        ends = taken.long().sum((0, 1)).cumsum(0)
        by_expert = x.flatten(0, 1).index_select(0, order // self.active)
        by_expert = grouped_linear(grouped_linear(by_expert, self.fc1, ends).relu().square(), self.fc2, ends)
        by_token = by_expert.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (by_token * shares[..., None].to(by_token.dtype)).sum(2), imbalance


class Block(nn.Module):
    def __init__(self, attn: Attention, mlp: MLP | Mixture, dropout: float, token_shift: bool) -> None:
        super().__init__()
        self.attn = attn
        self.mlp = mlp
        self.dropout = dropout
        self.token_shift = token_shift

    def forward(self, x: Tensor, visible: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Also gives a mixture's balancing loss."""
        x = x + F.dropout(self.attn(self._branch_input(x, visible), visible), self.dropout, self.training)
        branch = self.mlp(self._branch_input(x, visible))
        branch, imbalance = branch if isinstance(self.mlp, Mixture) else (branch, None)
        return x + F.dropout(branch, self.dropout, self.training), imbalance

    def _branch_input(self, x: Tensor, visible: Tensor | None) -> Tensor:
        return shift(norm(x), visible) if self.token_shift else norm(x)


class GPT(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        width: int = 128,
        depth: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
        token_shift: bool = False,
        experts: int = 0,
        active_experts: int = 2,
        balancing: float = 0.01,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        mlp = partial(Mixture, width, experts, active_experts) if experts else partial(MLP, width)
        self.blocks = nn.ModuleList(Block(Attention(width, heads), mlp(), dropout, token_shift) for _ in range(depth))
        self.balancing = balancing if experts else 0.0
        self.head = nn.Linear(width, vocab_size, bias=False)
        # Its rows are normalised, so the smaller they start, the faster they learn.
        nn.init.normal_(self.embedding.weight, std=0.05)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The logits of each position's next token. `attention_mask` is 0 at padding."""
        visible = None if attention_mask is None else _visible(attention_mask)
        x = norm(self.embedding(input_ids))
        imbalances = []
        for block in self.blocks:
            x, imbalance = block(x, visible)
            imbalances.append(imbalance)
        logits = self.head(norm(x))
        if self.training and self.balancing:
            return with_auxiliary_loss(logits, self.balancing * torch.stack(imbalances).mean(0))
        return logits


def _visible(attention_mask: Tensor) -> Tensor:
    """Each token sees itself, and the tokens before it that are no padding: [batch, 1, queries, keys]."""
    keys = torch.arange(attention_mask.shape[1], device=attention_mask.device)
    queries = keys[:, None]
    return ((keys < queries) & attention_mask.bool()[:, None, None]) | (keys == queries)
