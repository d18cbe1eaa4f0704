"""Training mode, for a model of which some parts were built to stay in evaluation mode."""

from collections.abc import Iterable

from torch import nn
from torch.nn.modules.batchnorm import _NormBase


def frozen_modules(model: nn.Module) -> list[str]:
    """The submodules that the constructor has put in evaluation mode and left with nothing to train.

    A whole pretrained model also comes in evaluation mode, and there its dropout layers do not count as frozen.
    """
    found = []
    for name, child in model.named_children():
        parameters = list(child.parameters())
        meant = bool(parameters) or model.training
        if meant and not child.training and not any(parameter.requires_grad for parameter in parameters):
            found.append(name)
        else:
            found += [f"{name}.{below}" for below in frozen_modules(child)]
    return found


def start_training(model: nn.Module, frozen: Iterable[str] = (), noise: bool = True) -> None:
    """Without `noise` there is no dropout of any kind, whose masks no two devices or compilers would draw alike."""
    model.train()
    for name in frozen:
        model.get_submodule(name).eval()
    for layer in () if noise else model.modules():
        # cuDNN differentiates an RNN only while it trains.
        layer.training = layer.training and isinstance(layer, _NormBase | nn.RNNBase)
        if isinstance(layer, nn.RNNBase):
            layer.dropout = 0.0
