"""What a worker is to train, in plain values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.modules.calling import Signature
from lockstep.modules.spec import ModelSpec, seed_host


@dataclass(frozen=True)
class WorkerTask:
    model_spec: dict[str, Any]
    signature: dict[str, Any]
    seed: int
    weights: dict[str, Tensor]  # the first `state_dict`
    loss_kind: str  # as data.json names the task
    optimizer: str  # sgd, adam, adamw or lamb
    arguments: dict[str, Any]  # of the optimizer, under torch's names
    param_groups: list[dict[str, Any]]  # with names in place of the parameters
    clip_norm: float | None
    in_eval_mode: list[str]  # the modules that stay out of training mode
    captured: list[str]  # the parameters whose gradients a step gives back

    def model(self) -> nn.Module:
        try:
            seed_host(self.seed)
            model = ModelSpec(**self.model_spec)()
        except (ImportError, SyntaxError, AttributeError, TypeError) as error:
            raise UserError(
                f"{self.model_spec['target']} cannot be built under accelerator.python: {error}. "
                "Use only what that Python and its packages have."
            ) from error
        model.load_state_dict(self.weights)
        self.set_modes(model)
        return model

    def set_modes(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            module.training = name not in self.in_eval_mode

    def groups(self, model: nn.Module) -> list[dict[str, Any]]:
        weights = dict(model.named_parameters())
        return [{**group, "params": [weights[name] for name in group["params"]]} for group in self.param_groups]

    def loss(self, model: Any, inputs: Any, targets: Tensor) -> Tensor:
        """The same losses as in `lockstep.tasks`, which needs a newer Python than a worker has."""
        outputs = Signature(**self.signature).call(model, inputs).float()
        if self.loss_kind == "classification" and targets.is_floating_point():
            return (outputs.log_softmax(-1) * targets).sum() / -len(targets)
        if self.loss_kind == "classification":
            return F.cross_entropy(outputs, targets)
        if self.loss_kind == "binary":
            return F.binary_cross_entropy_with_logits(outputs, targets.reshape(outputs.shape))
        if self.loss_kind == "regression":
            return (outputs - targets.reshape(outputs.shape)).square().mean()
        return outputs if outputs.ndim == 0 else outputs.sum() / len(targets)


def named_tensors(model: nn.Module) -> dict[str, Any]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
