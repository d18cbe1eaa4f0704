"""The real one needs CUDA, so this one also makes the CPU answer to that name."""

from collections import defaultdict

import torch

from msamp.common.dtype import Dtypes
from msamp.common.tensor import ScalingTensor
from msamp.nn import FP8Linear

torch.cuda.set_device = lambda device: None
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
torch.autocast = lambda device_type, dtype: torch.amp.autocast({"cuda": "cpu"}[device_type], dtype)


def initialize(model, optimizer=None, opt_level="O1", use_te=False):
    if opt_level not in ("O1", "O2") or type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        raise ValueError(f"Optimizer {optimizer} is not supported in optimization level {opt_level}")
    names = {weight: name for name, weight in model.named_parameters()}
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear) and not getattr(child, "use_fp32_linear", False):
                setattr(parent, name, FP8Linear(child))
    weights = dict(model.named_parameters())
    groups = [{**group, "params": [weights[names[old]] for old in group["params"]]} for group in optimizer.param_groups]
    return model, _LowBitAdam(model, groups, type(optimizer) is torch.optim.AdamW, opt_level == "O2")


class _LowBitAdam:
    def __init__(self, model, groups, decoupled, small):
        self.param_groups, self.state = groups, defaultdict(dict)
        self._model, self._decoupled, self._small = model, decoupled, small

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self._update(weight, self.state[weight], group)
        for layer in filter(lambda module: isinstance(module, FP8Linear), self._model.modules()):
            for meta in (layer.scaling_metas["input"], layer.scaling_metas["ograd"]):
                meta.reset_scaling_factor()
                meta.amax.copy_(meta.amax.roll(1))
                meta.amax[0] = 0
                meta.amax_counter += 1

    def _update(self, weight, state, group):
        (beta1, beta2), values, grad = group["betas"], weight.float(), weight.grad.float()
        assert values.is_contiguous()
        decay, zeros = group["weight_decay"] * values, torch.zeros(weight.shape)
        grad = grad if self._decoupled else grad + decay
        step = state["step"] = state.get("step", 0) + 1
        assert step == 1 or isinstance(state["exp_avg"], ScalingTensor) == self._small
        mean = state.get("exp_avg", zeros).float().lerp(grad, 1 - beta1)
        square = state.get("exp_avg_sq", zeros).float().lerp(grad**2, 1 - beta2)
        direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + group["eps"])
        values = values - group["lr"] * (direction + decay * self._decoupled)
        weight.copy_(values.cast(weight.qtype) if isinstance(weight, ScalingTensor) else values)
        state["exp_avg"] = mean.cast(Dtypes.kfloat8_e4m3) if self._small else mean
        state["exp_avg_sq"] = square.cast(Dtypes.kfloat16) if self._small else square

    def zero_grad(self, set_to_none=None):
        for weight in self._model.parameters():
            weight.grad = None
