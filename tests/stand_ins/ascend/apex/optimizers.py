import torch


class FusedAdam:
    def __init__(self, *args, **kwargs):
        raise RuntimeError("apex.optimizers.FusedAdam requires cuda extensions")


class Lamb(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0, adam=False):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.adam = adam

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                state["step"] = state.get("step", 0) + 1
                mean = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * weight.grad
                square = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * weight.grad**2
                update = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
                above, below = state["weight_norm"], state["adam_norm"] = weight.norm().clamp(max=10), update.norm()
                state["trust_ratio"] = above / below if above and below else 1  # a tensor, or an int
                weight -= group["lr"] * (1 if self.adam else state["trust_ratio"]) * update
