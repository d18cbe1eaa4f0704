"""Listening to a model's layers, for a comparison with another copy of it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase


class ActivationRecorder:
    """Keeps every layer's output, in the order of execution. A layer's later calls are numbered: `layer#2`.

    The values of the outputs that are in `replacing` go on to the next layer in place of the model's own.
    """

    def __init__(self, model: nn.Module, replacing: Mapping[str, Tensor] | None = None) -> None:
        self._heard: dict[str, Tensor] = {}
        self._replacing = replacing or {}
        self.hooks = [
            layer.register_forward_hook(partial(self._hear, name)) for name, layer in model.named_modules() if name
        ]

    def _hear(self, name: str, _layer: nn.Module, _inputs: Any, output: Any) -> Tensor | None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, Tensor) and first.is_floating_point():
            key, calls = name, 1
            while key in self._heard:
                calls += 1
                key = f"{name}#{calls}"
            self._heard[key] = first.detach().clone()  # the next layer may work in place
            if first is output and key in self._replacing and self._replacing[key].shape == output.shape:
                return output + (self._replacing[key].to(output) - output).detach().nan_to_num(0, 0, 0)
        return None

    def take(self) -> dict[str, Tensor]:
        heard, self._heard = self._heard, {}
        return heard


def train_without_noise(model: nn.Module) -> None:
    """Training mode without dropout of any kind, whose masks no two devices or compilers would draw alike."""
    for layer in model.modules():
        layer.training = isinstance(layer, _NormBase | nn.RNNBase)  # cuDNN differentiates an RNN only while it trains
        if isinstance(layer, nn.RNNBase):
            layer.dropout = 0.0
