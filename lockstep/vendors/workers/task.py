"""What a worker is to train, in plain values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.modules.calling import Signature
from lockstep.modules.spec import ModelSpec


@dataclass(frozen=True)
class Task:
    model_spec: dict[str, Any]
    signature: dict[str, Any]
    seed: int
    weights: dict[str, Tensor]  # the first `state_dict`
    objective: str  # classification, regression or own
    optimizer: str  # sgd, adam, adamw or lamb
    arguments: dict[str, Any]  # of the optimizer, under torch's names
    decayed: list[str]  # the parameters that are trained with weight decay
    spared: list[str]  # and those that are trained without
    clip_norm: float | None
    resting: list[str]  # the modules that stay out of training mode
    watched: bool  # whether steps give their gradients

    @property
    def trained(self) -> list[str]:
        return self.decayed + self.spared

    def model(self) -> nn.Module:
        try:
            model = ModelSpec(**self.model_spec).create(self.seed)
        except (ImportError, SyntaxError, AttributeError, TypeError) as error:
            raise UserError(
                f"{self.model_spec['target']} cannot be built under accelerator.python: {error}. "
                "Use only what that Python and its packages have."
            ) from error
        model.load_state_dict(self.weights)
        for name, weight in model.named_parameters():
            weight.requires_grad_(name in self.trained)
        self.set_modes(model)
        return model

    def set_modes(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            module.training = name not in self.resting

    def groups(self, model: nn.Module) -> list[dict[str, Any]]:
        weights = dict(model.named_parameters())
        groups: list[dict[str, Any]] = [
            {"params": [weights[name] for name in self.decayed]},
            {"params": [weights[name] for name in self.spared], "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]

    def loss(self, model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
        """As `lockstep.tasks` has it, which needs a newer Python."""
        outputs = Signature(**self.signature).call(model, inputs).float()
        if self.objective == "classification":
            return (outputs.log_softmax(-1) * targets).sum() / -len(targets)
        if self.objective == "regression":
            return (outputs - targets).square().mean()
        return outputs if outputs.ndim == 0 else outputs.sum() / len(targets)


def named_tensors(model: nn.Module) -> dict[str, Any]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
