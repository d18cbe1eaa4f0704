"""DeepSpeed's ZeRO, stages 0 to 3. It sees an fp32 model, and an optimizer that hands each step back to us."""

import logging
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError, import_extra
from lockstep.core.world import ALONE, World
from lockstep.precision.wrapper import PrecisionWrapper


class _Callback(torch.optim.Optimizer):
    def __init__(self, parameters: list[Any]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.on_step: Callable[[list[Tensor]], None] | None = None

    def step(self, closure: Any = None) -> Any:
        if self.on_step:  # ZeRO-3 takes a trial step while it starts
            on_step = self.on_step
            self.on_step = None
            on_step(self.param_groups[0]["params"])


class ZeroShards:
    """Under ZeRO 1 to 3 the optimizer gets one flat buffer, and this knows where each tensor lies in it."""

    def __init__(self, network: PrecisionWrapper, settings: dict[str, Any]) -> None:
        deepspeed = _deepspeed(network.device)
        world = World.current()
        self._stage = settings["zero_optimization"]["stage"]
        self.shard_group = world if self._stage else ALONE
        parameters: dict[str, Any] = dict(network.model.named_parameters())
        self._parameters = {name: parameters[name] for name in network.shapes}
        self._reached: set[str] = set()  # the flat buffer has zeros for the others, on which the update would act
        for name, weight in self._parameters.items():
            weight.register_post_accumulate_grad_hook(partial(_note, self._reached, name))
        owners = [module for module in network.model.modules() if any(True for _ in module.parameters(recurse=False))]
        self.gathering = owners if self._stage == 3 else []
        self._optimizer = _Callback(list(self._parameters.values()))
        try:
            with _on_device(network.device):
                deepspeed.init_distributed()
                first = next(iter(parameters.values()))
                for weight in parameters.values():  # ZeRO-3 broadcasts and cuts each before the next takes memory
                    weight.data = weight.data.contiguous()
                    if self._stage == 3 and weight is first:
                        deepspeed.zero.Init(
                            nn.ParameterList([first]), config_dict_or_path=settings, dtype=torch.float32
                        )
                    elif self._stage == 3:
                        first.convert_to_zero_parameters([weight])
                for buffer in network.buffers():
                    buffer.data = buffer.to(network.device)
                self._engine, *_ = deepspeed.initialize(model=network, optimizer=self._optimizer, config=settings)
        except (ValueError, AssertionError) as error:
            raise UserError(f"DeepSpeed refuses its settings: {error}\nCorrect engine.config.") from error
        # Its hooks would keep it, and its buffers, alive through the later jobs of a sweep.
        weakref.finalize(self, self._engine.destroy).atexit = False
        offloads = settings["zero_optimization"].get("offload_optimizer", {}).get("device") == "cpu"
        self.pieces: dict[str, Tensor] = {} if self._stage else self._parameters
        self.starts: dict[str, int] = {}
        for name, weight in (parameters if self._stage == 3 else self._parameters).items() if self._stage else ():
            piece = weight.new_zeros(0, device="cpu" if offloads else None)
            start = 0
            if self._stage == 3:  # the last ranks' pieces are padded
                piece = self._master(weight) if weight.requires_grad else weight.ds_tensor
                start = min(weight.ds_numel, world.rank * len(piece))
                piece = piece[: weight.ds_numel - start]
            elif fragment := weight._hp_mapping:
                piece = fragment.hp_fragment
                start = fragment.lp_fragment_address.start
            self.pieces[name] = piece.detach()
            self.starts[name] = start

    def _master(self, weight: Tensor) -> Tensor:
        """`safe_get_local_fp32_param` would give a copy of one that is offloaded."""
        return self._engine.optimizer._get_fp32_opt_state_partition(weight, release_swap_buffers=True)[0]

    def forward(self, inputs: Inputs) -> Tensor:
        return self._engine(inputs)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss, scale_wrt_gas=False)
        if not last:
            self._engine.step()  # which only counts the micro-batch

    def step(self, apply: Callable[[dict[str, Any]], Any]) -> Any:
        results = []
        self._optimizer.on_step = lambda buffers: results.append(apply(self._gradients(buffers)))
        self._engine.step()
        self._optimizer.on_step = None
        self._reached.clear()
        if results:
            return results[0]
        # ZeRO met an overflow, of which the loss scale must hear.
        return apply({name: torch.full_like(self.pieces[name], torch.nan) for name in self._parameters})

    def _gradients(self, buffers: list[Any]) -> dict[str, Tensor]:
        if self._stage == 0:
            return {name: weight.grad for name, weight in self._parameters.items() if name in self._reached}
        (flat,) = buffers
        return {
            name: flat.grad.narrow(0, piece.storage_offset() - flat.storage_offset(), len(piece))
            if len(piece)
            else piece
            for name, piece in self.pieces.items()
            if name in self._reached
        }

    def publish(self) -> None:
        if self._stage == 3:
            self._engine.optimizer._reassign_or_swap_out_partitioned_parameters(0)
            self._engine.empty_partition_cache()  # small parameters stay gathered between passes
        elif self._stage:
            self._engine.optimizer.update_lp_params()


def _note(reached: set[str], name: str, _weight: Tensor) -> None:
    reached.add(name)


@contextmanager
def _on_device(device: torch.device) -> Iterator[None]:
    """DeepSpeed takes the GPU whose index is LOCAL_RANK, whatever `accelerator.index` has chosen."""
    local_rank = os.environ["LOCAL_RANK"]
    os.environ["LOCAL_RANK"] = local_rank if device.index is None else str(device.index)
    try:
        yield
    finally:
        os.environ["LOCAL_RANK"] = local_rank


def _deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
    deepspeed = import_extra("deepspeed", "deepspeed", "engine=deepspeed")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # its own calls
    # On a CPU it would first spend a minute building a shared-memory all-reduce, whose buffers outlive the run.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
