"""python benchmarks/peers/nano_gpt.py TEXT: the CPU recipe of Karpathy's nanoGPT, in fp32, as a plain script.

It has that recipe's model, batches, optimizer and schedule. To give it its best time, its AdamW is fused, it saves
nothing, and it is scored only once: on the whole last tenth of the text, as Lockstep is. It prints that loss.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEPTH, HEADS, WIDTH = 4, 4, 128
CONTEXT, BATCH = 64, 12
STEPS, WARMUP_STEPS = 2000, 100
PEAK_RATE, FINAL_RATE = 1e-3, 1e-4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH, bias=False)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.norm2 = nn.LayerNorm(WIDTH, bias=False)
        self.mlp_in = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.mlp_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.attention_out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.norm2(x))))


class NanoGPT(nn.Module):
    """GPT-2 without biases: learned positions, and a head that is tied to the embedding."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * DEPTH) if "_out." in name else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss on windows of CONTEXT + 1 tokens."""
        x = self.norm(self.blocks(self.tokens(windows[:, :-1]) + self.positions.weight))
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), windows[:, 1:].flatten())


def rate(step: int) -> float:
    if step < WARMUP_STEPS:
        return PEAK_RATE * (step + 1) / (WARMUP_STEPS + 1)
    progress = (step - WARMUP_STEPS) / (STEPS - WARMUP_STEPS)
    return FINAL_RATE + (PEAK_RATE - FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2


def stepper(model: NanoGPT, ids: Tensor, compile: bool) -> Callable[[int], None]:
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    gains = [weight for weight in model.parameters() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    loss = torch.compile(model) if compile else model
    windows = ids.unfold(0, CONTEXT + 1, 1)

    def step(number: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = rate(number)
        optimizer.zero_grad()
        loss(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(matrices + gains, 1.0, foreach=True)
        optimizer.step()

    return step


@torch.no_grad()
def score(model: NanoGPT, ids: Tensor) -> float:
    windows = ids.unfold(0, CONTEXT + 1, CONTEXT)
    return sum(model(batch).item() * len(batch) for batch in windows.split(2 * BATCH)) / len(windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-steps", type=int, default=STEPS, help="stop early, without changing the schedule")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    characters, numbers = np.unique(np.fromfile(arguments.text, np.uint8), return_inverse=True)
    ids = torch.from_numpy(numbers)
    held_out = int(0.9 * len(ids))
    torch.manual_seed(arguments.seed)
    model = NanoGPT(len(characters))
    step = stepper(model, ids[:held_out], arguments.compile)
    for number in range(arguments.max_steps):
        step(number)
    print(score(model, ids[held_out:]))


if __name__ == "__main__":
    main()
