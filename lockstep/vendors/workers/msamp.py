"""Microsoft's MS-AMP: alone at levels O1 and O2, and through its DeepSpeed at O3."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import msamp
import torch
from msamp.common.dtype import Dtypes
from msamp.common.tensor import ScalingTensor
from msamp.nn import clip_grad_norm_
from torch import Tensor

from lockstep.core.trees import select, tree_map
from lockstep.vendors.installation import starting
from lockstep.vendors.workers.task import WorkerTask, named_tensors

_MOMENTS = {"exp_avg": Dtypes.kfloat8_e4m3, "exp_avg_sq": Dtypes.kfloat16}  # from O2 on
_SCALING = ("scale", "scale_inv", "amax", "amax_counter")


class MsAmpTrainer:
    def __init__(
        self,
        task: WorkerTask,
        level: str,
        layers: list[str],
        bf16: bool,
        device: int,
        zero: dict[str, Any] | None,
        ranks: int,
    ) -> None:
        """`layers` are the linear layers to convert, and `zero` is DeepSpeed's config."""
        with starting("MS-AMP"):
            torch.cuda.set_device(device)
        self._task = task
        self._level = level
        self._layers = layers
        self._bf16 = bf16
        self._ranks = ranks
        model = task.model().cuda()
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and name not in layers:
                module.use_fp32_linear = True  # type: ignore[assignment]
        for weight in model.parameters():
            weight.data = weight.data.contiguous()  # its Adam asserts that, and LeNet's are channels-last
        constructor = torch.optim.AdamW if task.optimizer == "adamw" else torch.optim.Adam
        optimizer = constructor(task.groups(model), **task.arguments)
        self._engine: Any = None
        if zero:
            with starting("MS-AMP"):
                from msamp import deepspeed

            own = {"msamp": {"enabled": True, "opt_level": level}, "gradient_clipping": task.clip_norm or 0.0}
            self._engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={**zero, **own})
            self._model, self._optimizer = self._engine.module, self._engine.basic_optimizer
        else:
            self._model, self._optimizer = msamp.initialize(model, optimizer, opt_level=level)
        task.set_modes(self._model)

    def step(
        self, inputs: Any, targets: Tensor, micro_batches: list[list[Any]], lr: float, seed: int
    ) -> dict[str, Any]:
        torch.manual_seed(seed)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        engine = self._engine
        inputs, targets = tree_map(lambda tensor: tensor.cuda(), (inputs, targets))
        losses = []
        for number, (start, stop, weight) in enumerate(micro_batches, 1):
            if engine:
                engine.set_gradient_accumulation_boundary(number == len(micro_batches))
            with torch.autocast("cuda", torch.bfloat16) if self._bf16 else nullcontext():
                loss = weight * self._task.loss(engine or self._model, *select((inputs, targets), slice(start, stop)))
            if engine:  # which takes the mean over the ranks, where the weights ask for the sum
                engine.backward(loss * self._ranks, scale_wrt_gas=False)
            else:
                loss.backward()
            losses.append(loss.detach())
        weights = named_tensors(self._model)
        gradients = {name: weights[name].grad.float()[None].clone() for name in self._task.captured}
        if engine:
            engine.step()
        else:
            if self._task.clip_norm:
                clip_grad_norm_(self._model.parameters(), self._task.clip_norm)
            self._optimizer.step()
            self._optimizer.zero_grad(set_to_none=True)
        return {"losses": torch.stack(losses).sum().view(1, 1), "gradients": gradients}

    def read(self) -> dict[str, Any]:
        """Under ZeRO the model has FP8 copies, and one of the ranks the master of each."""
        tensors = {}
        for name, tensor in named_tensors(self._model).items():
            if not isinstance(tensor, ScalingTensor):
                tensors[name] = tensor
            elif getattr(tensor, "_link_hp_param", tensor) is not None:
                tensors[name] = getattr(tensor, "_link_hp_param", tensor).float()
        return {"tensors": tensors, "scales": {name: self._scales(name) for name in self._layers}}

    def _scales(self, name: str) -> Tensor:
        layer = self._model.get_submodule(name)
        weight = 1 / layer.weight.cast(Dtypes.kfloat8_e4m3).meta.scale_inv
        scales = (layer.scaling_metas["input"].scale, weight, layer.scaling_metas["ograd"].scale)
        return torch.tensor([float(scale) for scale in scales])

    def memory(self) -> dict[str, Tensor]:
        memory = dict(self._scaling())
        for key, slot in self._slots():
            state = self._optimizer.state.get(slot, {})
            zeros = torch.zeros(slot.shape)
            memory[f"{key}/step"] = torch.tensor(state.get("step", 0))
            memory.update({f"{key}/{moment}": state.get(moment, zeros).float() for moment in _MOMENTS})
            if self._engine:
                memory[f"{key}/master"] = slot.float()
        return memory

    @torch.no_grad()
    def load(self, weights: dict[str, Tensor], memory: dict[str, Tensor]) -> None:
        for name, tensor in named_tensors(self._model).items():
            if name in weights:
                _assign(tensor, weights[name])
        for key, tensor in self._scaling():
            tensor.copy_(memory[key])
        for key, slot in self._slots():
            if self._engine:
                _assign(slot, memory[f"{key}/master"])
            state = self._optimizer.state[slot] = {"step": int(memory[f"{key}/step"])}
            for moment, small in _MOMENTS.items():
                values: Any = memory[f"{key}/{moment}"].cuda()
                state[moment] = values if self._level == "O1" else values.cast(small)

    def _slots(self) -> Iterator[tuple[str, Any]]:
        """What the optimizer steps: the parameters or, under ZeRO, this rank's masters."""
        for number, group in enumerate(self._optimizer.param_groups):
            yield from ((f"{number}.{index}", slot) for index, slot in enumerate(group["params"]))

    def _scaling(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._layers:
            for role, meta in self._model.get_submodule(name).scaling_metas.items():
                yield from ((f"{name}/{role}/{field}", getattr(meta, field)) for field in _SCALING)


def _assign(target: Any, values: Any) -> None:
    target.copy_(values.cuda().cast(target.qtype) if isinstance(target, ScalingTensor) else values)
