"""ZeRO as MS-AMP has it: the model holds FP8 weights, and each has its 16-bit master on one of the ranks."""

import copy

import torch
import torch.distributed as dist

import msamp
from msamp.common.dtype import Dtypes
from msamp.common.tensor import ScalingTensor
from msamp.nn import clip_grad_norm_


def initialize(args=None, model=None, optimizer=None, *, config=None):
    dist.init_process_group("gloo")
    engine = _Engine(model, optimizer, config)
    return engine, engine.basic_optimizer, None, None


class _Engine:
    def __init__(self, model, optimizer, config):
        assert config["msamp"] == {"enabled": True, "opt_level": "O3"}
        assert config["zero_optimization"]["stage"] in (1, 2)
        self._accumulate, self._clip = config["gradient_accumulation_steps"], config["gradient_clipping"]
        ranks = dist.get_world_size()
        assert config["train_batch_size"] == config["train_micro_batch_size_per_gpu"] * self._accumulate * ranks
        self.module, self.basic_optimizer = msamp.initialize(model, optimizer, "O2")
        self._fp8 = [weight for weight in model.parameters() if isinstance(weight, ScalingTensor)]
        for index, weight in enumerate(self._fp8):
            weight._link_hp_param = copy.copy(weight) if index % ranks == dist.get_rank() else None
            weight.qtype = Dtypes.kfloat8_e4m3
            weight.copy_(weight.float().cast(weight.qtype))
        for group in self.basic_optimizer.param_groups:
            masters = (getattr(weight, "_link_hp_param", weight) for weight in group["params"])
            group["params"] = [master for master in masters if master is not None]

    def __call__(self, *inputs):
        return self.module(*inputs)

    def set_gradient_accumulation_boundary(self, is_boundary):
        self._boundary = is_boundary

    def backward(self, loss, *, scale_wrt_gas=True):
        (loss / self._accumulate if scale_wrt_gas else loss).backward()

    def step(self):
        if not self._boundary:
            return
        for weight in self.module.parameters():
            mean = weight.grad.float() / dist.get_world_size()
            dist.all_reduce(mean)
            weight.grad = mean.cast(Dtypes.kfloat8_e4m3) if isinstance(weight, ScalingTensor) else mean
        clip_grad_norm_(self.module.parameters(), self._clip or float("inf"))
        for weight in self._fp8:
            if weight._link_hp_param:
                weight._link_hp_param.grad = weight.grad
        self.basic_optimizer.step()
        self.basic_optimizer.zero_grad()
        for index, weight in enumerate(self._fp8):
            values = weight._link_hp_param.float() if weight._link_hp_param else torch.empty(weight.shape)
            dist.broadcast(values, index % dist.get_world_size())
            weight.copy_(values.cast(weight.qtype))
