"""The bytes that an MLP block's generated kernels read and write in both passes, in FP8 with a scale for each tensor.

`python -m tests.lockstep.engines.memory_traffic` prints them. It needs no GPU. The six matmuls are left out, since
they are the same for all.
"""

from unittest import mock

from tests import fake_cuda, fake_triton  # before torch

# isort: split
import torch
from torch import nn
from torchao.float8 import convert_to_float8_training

import lockstep
from lockstep.engines.compiling import compile_full_batches
from lockstep.models.gpt import MLP, norm
from lockstep.modules.calling import Signature
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.policy import precision_named
from lockstep.precision.wrapper import PrecisionWrapper

CUDA = fake_cuda.DEVICE
TOKENS, WIDTH = 16_384, 1024
BLOCKS = {
    "the GPT's": lambda: (norm, MLP(WIDTH)),
    "with LayerNorm, biases and GELU": lambda: (
        nn.LayerNorm(WIDTH),
        nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)),
    ),
}


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.mlp = BLOCKS[kind]()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def _compiled(block, way):
    if way == "trainer":
        network = PrecisionWrapper(block, Signature(), precision_named("fp8_current", CUDA), CUDA)
        compile_full_batches(network, TOKENS)
        return lambda x: network(x, QuantizerInputs(network.new_history().scales, network.probe(0)))
    converted = lockstep.quantize(block, "fp8_current") if way == "quantize" else convert_to_float8_training(block)
    return torch.autocast("cuda", torch.bfloat16)(torch.compile(converted))


@mock.patch.object(fake_cuda.machine, "computes", False)
def touched(way, kind="the GPT's"):
    fake_triton.reset()
    block = Block(kind).to(CUDA)
    forward = _compiled(block, way)
    x = torch.empty(TOKENS, WIDTH, device=CUDA, requires_grad=True)
    fake_triton.launches.clear()
    fake_cuda.matmuls.clear()
    torch.autograd.grad(forward(x), [x, *block.parameters()], torch.empty_like(x))
    assert [each.kind for each in fake_cuda.matmuls] == 6 * ["TensorWise"]
    return sum(size for _, size in fake_triton.launches)


if __name__ == "__main__":
    fake_cuda.install()
    fake_triton.install()
    for kind in BLOCKS:
        sizes = (f"{way} {touched(way, kind) / 1e6:,.0f} MB" for way in ("trainer", "quantize", "torchao"))
        print(f"{kind}: {', '.join(sizes)}")
