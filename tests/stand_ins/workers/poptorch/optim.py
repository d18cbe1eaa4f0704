"""The state is torch's while it trains, and is given and taken under PopART's names."""

import torch

_NAMES = {"momentum_buffer": "Accl", "exp_avg": "Accl1", "exp_avg_sq": "Accl2", "step": "Step"}


class Optimizer:
    max_grad_norm, program = float("inf"), None

    def state_dict(self):
        if self.program is None:
            return {"ipu_state": None, "ipu_param": None}
        state = {
            name: tensors[0] if len(tensors) == 1 else torch.stack(tensors) for name, tensors in self._held().items()
        }
        return {"ipu_state": state, "ipu_param": {}}

    def load_state_dict(self, state):
        if "ipu_state" not in state or "ipu_param" not in state:
            raise RuntimeError("Only IPU optimizer states can be loaded onto the IPU.")
        for name, tensors in self._held().items():
            for index, tensor in enumerate(tensors):
                tensor.copy_(state["ipu_state"][name][index] if len(tensors) > 1 else state["ipu_state"][name])

    def _held(self):
        held = {}
        for name, shards in self.program.shards.items():
            for shard in filter(lambda shard: shard.requires_grad, shards):
                for key in self.keeps:
                    blank = torch.zeros(() if key == "step" else shard.shape)
                    held.setdefault(f"{_NAMES[key]}___{name}", []).append(self.state[shard].setdefault(key, blank))
        return held


class SGD(Optimizer, torch.optim.SGD):
    def __init__(self, params, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, *, max_grad_norm=None):
        torch.optim.SGD.__init__(self, params, lr, momentum, dampening, weight_decay, nesterov)
        self.max_grad_norm, self.keeps = max_grad_norm or float("inf"), ["momentum_buffer"] if momentum else []


class _Moments(Optimizer):
    keeps = ("exp_avg", "exp_avg_sq", "step")


class Adam(_Moments, torch.optim.Adam):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, *, max_grad_norm=None):
        torch.optim.Adam.__init__(self, params, lr, betas, eps, weight_decay)
        self.max_grad_norm = max_grad_norm or float("inf")


class AdamW(_Moments, torch.optim.AdamW):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, *, max_grad_norm=None):
        torch.optim.AdamW.__init__(self, params, lr, betas, eps, weight_decay)
        self.max_grad_norm = max_grad_norm or float("inf")


class LAMB(_Moments, torch.optim.Optimizer):
    def __init__(
        self,
        params,
        lr=1e-3,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=0.01,
        bias_correction=True,
        *,
        max_weight_norm=65500,
    ):
        torch.optim.Optimizer.__init__(self, params, {"lr": lr, "weight_decay": weight_decay})
        self.betas, self.eps, self.corrects, self.cap = betas, eps, bias_correction, max_weight_norm

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["step"] += 1
                mean, square = (
                    state[key].lerp_(weight.grad**power, 1 - beta) / (1 - self.corrects * beta ** state["step"].item())
                    for key, power, beta in zip(self.keeps, (1, 2), self.betas)
                )
                update = mean / (square.sqrt() + self.eps) + group["weight_decay"] * weight
                above, below = weight.norm().clamp(max=self.cap), update.norm()
                weight -= group["lr"] * (above / below if above and below else 1) * update
