"""A repeated block is compiled once, and trains as it does eagerly."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from lockstep.engines import compiling
from lockstep.engines.compiling import split_at_repeats
from lockstep.engines.engine import MODEL_STATE
from lockstep.precision.recipes import Rule
from tests.library import CLASSES, PLAIN_SGD, PRECISIONS, precision, trained
from tests.support import distance, updates


class Residual(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Deep(nn.Module):
    def __init__(self, recompute=False, rounds=1, block=Residual, depth=3):
        super().__init__()
        self.call = partial(checkpoint, use_reentrant=False) if recompute else lambda block, x: block(x)
        self.rounds = rounds
        self.stem = nn.Linear(128, 16)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(16, CLASSES)

    def forward(self, x):
        x = self.stem(x.flatten(1))
        for block in [*self.blocks] * self.rounds:
            x = self.call(block, x)
        return self.head(x)


def names(model, *quantized):
    paths = {module: path for path, module in model.named_modules()}
    return [paths[region] for region in split_at_repeats(model, quantized)]


def test_regions_are_the_repeated_blocks_and_what_else_gains_from_compiling():
    model = Deep()
    blocks = ["blocks.0", "blocks.1", "blocks.2"]
    assert names(model) == blocks
    assert names(model, model.head) == [*blocks, "head"]
    model.stem = nn.Sequential(nn.Linear(128, 8, bias=False), nn.Linear(8, 16, bias=False))
    assert names(model) == ["stem", *blocks]

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8), 3, enable_nested_tensor=False)
    assert names(nn.Sequential(nn.Linear(8, 8), encoder)) == ["1.layers.0", "1.layers.1", "1.layers.2"]


def test_a_model_that_repeats_little_stays_whole():
    assert names(nn.Sequential(*(Residual(width) for width in (4, 4, 5, 6, 7)))) == [""]
    assert names(nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(5)))) == [""]


def in_blocks(*arguments, **changes):
    return precision(*arguments, include=("blocks.*",), **changes)


RULES = (Rule(PRECISIONS["mxfp4"].recipe, "blocks.2.*", from_step=2),)
ATTENTION = partial(nn.TransformerEncoderLayer, 16, 2, 16, 0.0, batch_first=True)
CASES = {
    "delayed": (Deep, in_blocks("fp8"), 1),
    "stochastic": (Deep, in_blocks("nvfp4"), 1),
    "rules": (Deep, in_blocks("fp8", rules=RULES), 4),
    "recomputed": (partial(Deep, recompute=True), in_blocks("fp8", "bf16"), 1),
    "recomputed in O2": (partial(Deep, recompute=True), "bf16_o2", 1),
    "attention": (partial(Deep, block=ATTENTION), in_blocks("fp8"), 1),
    "called twice": (partial(Deep, rounds=2), in_blocks("fp8"), 1),
    "a storage level": (partial(Deep, depth=4), in_blocks("fp8", level="O3"), 4),  # which finds weights by name
    "whole in O2": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(128, CLASSES)), "bf16_o2", 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_like_blocks_share_a_graph_and_keep_their_own_scales_and_noise(case, monkeypatch):
    """This back end traces and partitions as Inductor does, and generates no code."""
    model, chosen, graphs = CASES[case]
    monkeypatch.setattr(compiling, "compiled", lambda f, **_: torch.compile(f, dynamic=False, backend="aot_eager"))
    monkeypatch.setattr(compiling, "KEEPS_CASTS", True)
    fast, eager = (trained(model, PLAIN_SGD, precision=chosen, compile=choice) for choice in (True, False))
    counters.clear()
    assert distance(updates(fast, 4), updates(eager, 4)) < 1e-5
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (graphs, {})
    torch.testing.assert_close(fast.engine.state()["history/amaxes"], eager.engine.state()["history/amaxes"])


def test_a_checkpoint_of_a_compiled_block_keeps_its_flags():
    built = trained(Deep, compile=True)
    built.execution.network.model.blocks[0].has_started = True
    assert MODEL_STATE in built.engine.state()
