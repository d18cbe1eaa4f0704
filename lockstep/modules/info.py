"""What a trial pass shows about a model. It serves estimates, messages and early refusals, and never the arithmetic."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lockstep.core.errors import UserError
from lockstep.core.torch_private import BatchNormBase
from lockstep.core.trees import leaves
from lockstep.modules.activations import hooked
from lockstep.modules.attributes import fingerprint, fingerprints, first_difference
from lockstep.modules.modes import frozen_modules, start_training
from lockstep.modules.noise import around_calls
from lockstep.modules.spec import host_generators
from lockstep.modules.tensors import named_tensors


@dataclass(frozen=True)
class ModelInfo:
    parameters: int
    trainable: int  # of those
    frozen: list[str]  # the modules that stay in evaluation mode
    calls: dict[str, int]  # how often the pass called each module or, once that is counted, multiplied by each weight
    unreached: list[str]  # the trainable parameters that got no gradient from it
    moving: list[str]  # the buffers that it changed
    accumulates_twice: bool  # whether a weight got two gradients, as under reentrant checkpointing of a shared block
    activation_bytes: int  # kept for the backward pass, per sample
    draws: bool  # whether it took random numbers from the host
    mixes_samples: bool  # in evaluation too, as BatchNorm does without running statistics
    operations: int  # in the backward graph
    largest_linear: int | None  # in weights; None if anything but linear layers holds a matrix
    vmap_obstacle: str | None  # what vmap would get wrong without raising an error
    self_contained: list[str] = field(default_factory=list)  # the modules that FSDP2 may gather one by one
    caches: list[str] = field(default_factory=list)  # the attributes and unsaved buffers that only a first pass set

    @classmethod
    def of(cls, model: nn.Module, call: Callable[[], Tensor], samples: int) -> "ModelInfo":
        """Make one forward pass by `call`, and a backward pass. That changes `model`, so give it a spare one."""
        frozen = frozen_modules(model)
        start_training(model, frozen)
        buffers = {name: buffer.to_dense().clone() for name, buffer in model.named_buffers()}
        attributes = fingerprints(model)
        generators = host_generators()
        calls: Counter[str] = Counter()
        own = {tensor.untyped_storage().data_ptr() for tensor in model.parameters()}
        saved: dict[int, int] = {}

        def measure(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        def forward() -> Tensor:
            calls.clear()
            with hooked(model, lambda name, _: calls.update([name])):
                return call()

        try:
            with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
                outputs = forward()
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):
                raise
            outputs = forward()  # `torch.func.grad` takes no such hooks, so what it keeps is not measured
        operations = _graph_size(outputs)
        accumulated: Counter[Tensor] = Counter()
        if outputs.requires_grad:
            with ExitStack() as hooks:
                for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(lambda w: accumulated.update([w])))
                outputs.sum().backward()
        elif not any(weight.requires_grad for weight in model.parameters()):
            raise UserError("The model has no parameter to train. Check requires_grad.")
        elif generators == host_generators():
            raise UserError("The model's output depends on no parameter that is trained. Check requires_grad.")
        drawn = [name for name, state in host_generators().items() if state != generators[name]]

        first_calls = dict(calls)
        filled = _python_state(model, buffers)
        caches = [name for name in attributes | filled if attributes.get(name, ...) != filled.get(name, ...)]
        if caches:
            forward()
        changed = first_difference(filled, _python_state(model, buffers))
        model.eval()
        changed = changed or first_difference(filled, _python_state(model, buffers))
        lasting = buffers.keys() | model.state_dict().keys()
        new_buffer = first_difference(
            {name: buffer.shape for name, buffer in buffers.items()},
            {name: buffer.shape for name, buffer in model.named_buffers() if name in lasting},
        )
        linears = {id(weight) for m in model.modules() if isinstance(m, nn.Linear) for weight in m.parameters()}
        matrices = [weight for weight in model.parameters() if weight.ndim > 1]
        only_linear = linears.issuperset(map(id, matrices))
        return cls(
            parameters=sum(weight.numel() for weight in model.parameters()),
            trainable=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            frozen=frozen,
            calls=first_calls,
            unreached=[name for name, w in model.named_parameters() if w.requires_grad and not accumulated[w]],
            moving=[n for n, b in model.named_buffers() if n not in buffers or not b.to_dense().equal(buffers[n])],
            accumulates_twice=max(accumulated.values(), default=0) > 1,
            activation_bytes=sum(size for address, size in saved.items() if address not in own) // samples,
            draws=bool(drawn),
            mixes_samples=any(isinstance(m, BatchNormBase) and not m.track_running_stats for m in model.modules()),
            operations=operations,
            largest_linear=max(map(torch.numel, matrices), default=0) if only_linear else None,
            vmap_obstacle=static_vmap_obstacle(model) or _shared_state(changed, new_buffer, drawn),
            caches=caches,
        )


def _python_state(model: nn.Module, first_buffers: Collection[str]) -> dict[str, object]:
    """Of the plain attributes, and of the buffers that the model has created as it ran."""
    created = {name: fingerprint(buffer) for name, buffer in model.named_buffers() if name not in first_buffers}
    return fingerprints(model) | created


def _graph_size(outputs: Tensor) -> int:
    seen = set()
    waiting = [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return len(seen)


def _shared_state(changed: str | None, new_buffer: str | None, drawn: list[str]) -> str | None:
    """Name any Python state that the members would share, since vmap runs the model's code once for all of them."""
    if new_buffer:
        return f"the model creates or resizes its buffer {new_buffer} as it runs"
    if changed:
        return f"the model changes its attribute {changed} as it runs"
    return next((f"the model draws random numbers from {name}" for name in drawn if name != "torch"), None)


def static_vmap_obstacle(model: nn.Module) -> str | None:
    """Say what vmap would silently get wrong in this model, as far as that shows without running it."""
    tensors = named_tensors(model)
    for name, tensor in tensors.items():
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            return f"{name} has a gradient hook"
        if tensor.layout != torch.strided or tensor.is_complex():
            return f"{name} is sparse or complex"
        if tensor.grad is not None and tensor.grad.is_sparse:
            return f"{name} has a sparse gradient"
    own = set(map(id, tensors.values()))
    extra = [key for key, value in model.state_dict(keep_vars=True).items() if id(value) not in own]
    return f"its state_dict has {extra[0]}, which is neither a parameter nor a buffer" if extra else None


class _Readers(TorchFunctionMode):
    """Notes, for each parameter, the modules that were running at every one of its uses."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[nn.Module] = []
        self.called: set[nn.Module] = set()
        self.always_inside: dict[int, set[nn.Module]] = {}

    def enter(self, module: nn.Module, _inputs: Any) -> None:
        self.running.append(module)
        self.called.add(module)

    def leave(self, _module: nn.Module, _inputs: Any, _output: Any) -> None:
        self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, torch.dtype | torch.device):  # which a piece has too
            for weight in leaves((args, kwargs)):
                if isinstance(weight, nn.Parameter):
                    self.always_inside.setdefault(id(weight), set(self.running)).intersection_update(self.running)
        return result


@torch.no_grad()
def self_contained(model: nn.Module, forward: Callable[[], object]) -> list[str]:
    """The modules that can have their weights gathered just for their own calls: none is tied or read from outside."""
    readers = _Readers()
    with around_calls(model, readers.enter, readers.leave), readers:
        forward()
    paths: dict[int, list[str]] = {}
    for name, each in (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)):
        paths.setdefault(id(each), []).append(name)

    def keeps(module: nn.Module, weight: nn.Parameter) -> bool:
        inside = tuple(f"{path}." for path in paths[id(module)])
        is_tied = not all(path.startswith(inside) for path in paths[id(weight)])
        return not is_tied and module in readers.always_inside.get(id(weight), {module})

    return [
        name
        for name, module in model.named_modules()
        if name and module in readers.called and all(keeps(module, weight) for weight in module.parameters())
    ]
