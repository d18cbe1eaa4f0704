"""The CIFAR-10 ViT from timm in a plain loop, in fp32 or with torchao's emulated FP8."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training


def stepper(fp8: bool, compile: bool) -> Callable[[], None]:
    """It gets a fused optimizer, and one batch that needs no loading."""
    sizes = {"img_size": 32, "patch_size": 2, "embed_dim": 32, "depth": 4, "num_heads": 2, "num_classes": 10}
    model = VisionTransformer(**sizes, norm_layer=partial(nn.LayerNorm, eps=1e-5), act_layer="gelu_tanh")
    if fp8:
        convert_to_float8_training(model.blocks, config=Float8LinearConfig(emulate=True))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, (0.8, 0.999), weight_decay=3e-7, fused=True)
    forward = torch.compile(model) if compile else model
    images, labels = torch.rand(16, 3, 32, 32) * 2 - 1, torch.randint(10, (16,))

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(forward(images), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return step
