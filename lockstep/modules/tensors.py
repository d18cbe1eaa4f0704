"""A model's parameters and buffers: creating them, reading them and putting stored ones back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.serialization import deserialize, serialize
from lockstep.modules.attributes import attributes_preserved, put_back

_SERIALIZED = ".serialized"  # after the key of an entry of `state_dict` that is not a tensor


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, each once."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, named_tensors(model).values()))


@torch.no_grad()
def materialize(model: nn.Module, forward: Callable[[], object]) -> None:
    """Make the dry run in which lazy modules create their parameters. It moves no running statistics."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    forward()
    if is_lazy(model):  # some layers run only in training
        with preserved(model, attributes=False):
            model.train()
            forward()
    for module in model.modules():
        module.training = modes.get(module, True)


@contextmanager
def preserved(model: nn.Module, attributes: bool = True, parameters: bool = False) -> Iterator[None]:
    """Undo what passes in this block do to the model's buffers and, if asked, to its attributes and its parameters.

    A training pass may move parameters too, as it does those of a mean teacher.
    """
    registered = [(module, dict(module._buffers)) for module in model.modules()]
    tensors = [*model.buffers(), *(model.parameters() if parameters else ())]
    values = [(tensor, tensor.detach().clone()) for tensor in tensors if not nn.parameter.is_lazy(tensor)]
    try:
        with attributes_preserved(model) if attributes else nullcontext():
            yield
    finally:
        for module, buffers in registered:
            for name in set(module._buffers.keys()) - set(buffers):
                del module._buffers[name]
            for name, buffer in buffers.items():
                module._buffers[name] = buffer
        for tensor, value in values:
            put_back(tensor, value)


@contextmanager
def swapped(parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> Iterator[None]:
    """Let some parameters have other values for a while."""
    own = {name: parameters[name].data for name in values}
    try:
        for name, value in values.items():
            parameters[name].data = value
        yield
    finally:
        for name, value in own.items():
            parameters[name].data = value


def stored_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """`state_dict` as dense tensors only, which is what safetensors can hold."""
    stored = {}
    for key, value in model.state_dict().items():
        if isinstance(value, Tensor):
            stored[key] = value.to_dense()
        else:
            stored[key + _SERIALIZED] = serialize(value)
    return stored


def load_stored_state_dict(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    entries: dict[str, Any] = {
        key.removesuffix(_SERIALIZED): deserialize(value) if key.endswith(_SERIALIZED) else value
        for key, value in stored.items()
    }
    expected = model.state_dict(keep_vars=True)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    changeable = [key for key in entries if key in buffers or (key not in expected and _is_empty_buffer(model, key))]
    fit_buffers(model, {key: entries[key] for key in changeable}, device_of(model))
    sparse = [key for key, value in expected.items() if isinstance(value, Tensor) and value.is_sparse]
    model.load_state_dict(entries | {key: entries[key].to_sparse() for key in sparse})


def _is_empty_buffer(model: nn.Module, name: str) -> bool:
    path, _, leaf = name.rpartition(".")
    owner = dict(model.named_modules(remove_duplicate=False)).get(path)
    return owner is not None and leaf in owner._buffers


def fit_buffers(model: nn.Module, stored: Mapping[str, Tensor], device: torch.device) -> None:
    """Make room for stored buffers that training has created, or has replaced by ones of another shape or type."""
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    for name, tensor in stored.items():
        path, _, leaf = name.rpartition(".")
        found = own.get(name)
        if found is None or (
            not isinstance(found, nn.Parameter) and (found.shape, found.dtype) != (tensor.shape, tensor.dtype)
        ):
            model.get_submodule(path)._buffers[leaf] = torch.empty_like(tensor, device=device)
