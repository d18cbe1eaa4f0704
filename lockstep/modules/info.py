"""What one trial pass shows about a model."""

import copy
from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.modules.calling import Signature


@dataclass(frozen=True)
class ModelInfo:
    signature: Signature
    parameters: int
    calls: dict[str, int]  # how often a forward pass calls each module
    trained: dict[str, tuple[int, ...]]  # the shapes of the parameters that get a gradient
    moving: tuple[str, ...]  # the buffers of floats that a pass changes
    aliases: dict[str, str]  # each name in `state_dict`, and the first name of its tensor
    output_shape: tuple[int, ...]  # of one sample
    activation_bytes: int  # kept for the backward pass, per sample
    largest_linear: int | None  # in weights; None if anything but linear layers holds a matrix

    @classmethod
    def of(cls, model: nn.Module, inputs: Tensor, signature: Signature) -> "ModelInfo":
        before, model = dict(model.named_buffers()), copy.deepcopy(model).train()
        calls: Counter[str] = Counter()
        for name, module in model.named_modules():
            module.register_forward_hook(partial(lambda name, *_: calls.update([name]), name))
        first_names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        own = {tensor.untyped_storage().data_ptr() for tensor in model.parameters()}
        saved: dict[int, int] = {}

        def measure(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
            outputs = signature.call(model, inputs.clone())
        if not outputs.requires_grad:
            raise UserError("The model's output depends on no parameter that is trained. Check requires_grad.")
        forward_calls = dict(calls)  # a checkpointed block runs again in the backward pass
        outputs.sum().backward()
        linears = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
        matrices = [weight for weight in model.parameters() if weight.ndim > 1]
        return cls(
            signature=signature,
            parameters=sum(weight.numel() for weight in model.parameters()),
            calls=forward_calls,
            trained={name: tuple(w.shape) for name, w in model.named_parameters() if w.grad is not None},
            moving=tuple(n for n, b in model.named_buffers() if b.is_floating_point() and not b.equal(before[n])),
            aliases={name: first_names[id(tensor)] for name, tensor in model.state_dict(keep_vars=True).items()},
            output_shape=tuple(outputs.shape[1:]),
            activation_bytes=sum(size for address, size in saved.items() if address not in own) // len(inputs),
            largest_linear=max(map(torch.numel, matrices), default=0) if linears.issuperset(matrices) else None,
        )


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, each once."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
