"""Our Adam, AdamW and LAMB as apex's: NVIDIA's fused ones, or the Lamb of Ascend's fork, which has the same name."""

from collections.abc import Callable
from functools import partial

from torch import nn
from torch.optim import Optimizer

from lockstep.core.errors import UserError
from lockstep.optim.groups import MakeOptimizer
from lockstep.optim.lamb import Lamb
from lockstep.vendors.installation import starting


def as_apex(make: MakeOptimizer, model: nn.Module) -> Optimizer:
    """apex's counterpart of the built-in optimizer that `make` gives, with the same groups."""
    ours = make(model)
    settings = ours.defaults
    excludes = len(ours.param_groups) > 1
    with starting("apex"):
        from apex import optimizers

        constructor: Callable[..., Optimizer]
        if not isinstance(ours, Lamb):
            constructor = partial(optimizers.FusedAdam, adam_w_mode=settings["decoupled_weight_decay"])
        elif hasattr(optimizers, "Lamb"):
            _require(
                "Ascend's Lamb",
                bias_correction=(not settings["bias_correction"], "false"),
                max_weight_norm=(settings["max_weight_norm"] == 10, "10"),
                exclude_bias_and_norm=(not excludes, "false"),
            )
            constructor = partial(optimizers.Lamb, adam=settings["pin_ratio"])
        else:
            # Without use_nvlamb it applies the trust ratio only where there is decay, which is how it spares a tensor.
            _require(
                "NVIDIA's FusedLAMB",
                max_weight_norm=(settings["max_weight_norm"] is None, "null"),
                pin_ratio=(not settings["pin_ratio"], "false"),
                exclude_bias_and_norm=(not excludes or settings["weight_decay"] > 0, "false"),
            )
            constructor = partial(
                optimizers.FusedLAMB,
                bias_correction=settings["bias_correction"],
                max_grad_norm=float("inf"),  # the engine has clipped already, if it was asked to
                use_nvlamb=not excludes,
            )
        for weight in model.parameters():
            weight.data = weight.data.contiguous()  # its kernels walk through memory, and LeNet's is channels-last
        groups = [{key: group[key] for key in ("params", "weight_decay")} for group in ours.param_groups]
        return constructor(groups, **{key: settings[key] for key in ("lr", "betas", "eps", "weight_decay")})


def _require(optimizer: str, **keys: tuple[bool, str]) -> None:
    """Refuse what apex cannot express. Each key comes with whether its value fits, and with one that would."""
    if needed := [f"optimizer.{key}={value}" for key, (fits, value) in keys.items() if not fits]:
        raise UserError(f"{optimizer} needs {' '.join(needed)}. Set that, or use optimizer.backend=native.")
