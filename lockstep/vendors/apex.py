"""Our Adam, AdamW and LAMB as apex's: NVIDIA's fused ones, or the Lamb of Ascend's fork, which has the same name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lockstep.core.errors import UserError
from lockstep.optim.foreign import ForeignRule
from lockstep.optim.rules import AdamRule, LambRule
from lockstep.vendors.installation import starting


def apex_rule(
    rule: AdamRule | LambRule,
    betas: tuple[float, float],
    weight_decay: float,
    exclude_bias_and_norm: bool,
    weights: dict[str, Tensor],
) -> ForeignRule:
    with starting("apex"):
        from apex import optimizers

        constructor: Callable[..., Optimizer]
        if isinstance(rule, AdamRule):
            constructor = partial(optimizers.FusedAdam, adam_w_mode=rule.decoupled)
        elif hasattr(optimizers, "Lamb"):
            _require(
                "Ascend's Lamb",
                bias_correction=(not rule.bias_correction, "false"),
                max_weight_norm=(rule.max_weight_norm == 10, "10"),
                exclude_bias_and_norm=(not exclude_bias_and_norm, "false"),
            )
            constructor = partial(optimizers.Lamb, adam=rule.pin_ratio)
        else:
            # Without use_nvlamb it applies the trust ratio only where there is decay, which is how it spares a tensor.
            _require(
                "NVIDIA's FusedLAMB",
                max_weight_norm=(rule.max_weight_norm is None, "null"),
                pin_ratio=(not rule.pin_ratio, "false"),
                exclude_bias_and_norm=(not exclude_bias_and_norm or weight_decay > 0, "false"),
            )
            constructor = partial(
                optimizers.FusedLAMB,
                bias_correction=rule.bias_correction,
                max_grad_norm=float("inf"),  # the update has clipped already, if it was asked to
                use_nvlamb=not exclude_bias_and_norm,
            )

        def create(tensors: list[Tensor]) -> Optimizer:
            least = 2 if exclude_bias_and_norm else 0
            groups: list[dict[str, Any]] = [
                {"params": [tensor for tensor in tensors if tensor.ndim >= least]},
                {"params": [tensor for tensor in tensors if tensor.ndim < least], "weight_decay": 0.0},
            ]
            filled = [group for group in groups if group["params"]]
            return constructor(filled, betas=betas, eps=rule.eps, weight_decay=weight_decay)

        return ForeignRule(create, weights)  # whose trial steps find a missing extension, or the wrong device


def _require(optimizer: str, **keys: tuple[bool, str]) -> None:
    """Each key comes with whether its value can be expressed, and with one that can."""
    if needed := [f"optimizer.{key}={value}" for key, (fits, value) in keys.items() if not fits]:
        raise UserError(f"{optimizer} needs {' '.join(needed)}. Set that, or use optimizer.backend=native.")
