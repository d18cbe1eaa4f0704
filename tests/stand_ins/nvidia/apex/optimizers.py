import torch


def _direction(optimizer, group, weight, grad):
    """Adam's, with the decay on the gradient or, in `adam_w_mode`, on the direction."""
    (beta1, beta2), decay, state = group["betas"], group["weight_decay"] * weight, optimizer.state[weight]
    grad = grad if optimizer.adam_w_mode else grad + decay
    mean = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * grad
    square = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * grad**2
    if group["bias_correction"]:
        mean, square = mean / (1 - beta1 ** group["step"]), square / (1 - beta2 ** group["step"])
    return mean / (square.sqrt() + group["eps"]) + decay * optimizer.adam_w_mode


class FusedAdam(torch.optim.Optimizer):
    def __init__(
        self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-8, adam_w_mode=True, weight_decay=0.0
    ):
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.adam_w_mode = int(adam_w_mode)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for weight in group["params"]:
                weight -= group["lr"] * _direction(self, group, weight, weight.grad)


class FusedLAMB(FusedAdam):
    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-6,
        weight_decay=0.01,
        *,
        adam_w_mode=True,
        max_grad_norm=1.0,
        use_nvlamb=False,
    ):
        super().__init__(params, lr, bias_correction, betas, eps, adam_w_mode, weight_decay)
        self.defaults["max_grad_norm"], self.use_nvlamb = max_grad_norm, use_nvlamb

    @torch.no_grad()
    def step(self):
        norm = torch.cat([w.grad.flatten() for group in self.param_groups for w in group["params"]]).norm()
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for weight in group["params"]:
                update = _direction(self, group, weight, weight.grad / max(1, norm / self.defaults["max_grad_norm"]))
                adapts = (self.use_nvlamb or group["weight_decay"]) and weight.norm() and update.norm()
                weight -= group["lr"] * (weight.norm() / update.norm() if adapts else 1) * update
