"""A user's model factory, held to what an ensemble needs of it."""

from collections.abc import Callable

import torch
from torch import nn

from lockstep.core.errors import UserError
from lockstep.engines.seeding import generators_preserved
from lockstep.modules.attributes import first_difference
from lockstep.modules.spec import is_16_bit, seed_host, widened
from lockstep.modules.tensors import is_lazy, named_tensors


class Factory:
    """Gives a new model for whatever seed the host has just been given."""

    def __init__(self, make_model: Callable[[], nn.Module], seed: int) -> None:
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise UserError(
                f"make_model must be a function that builds a new model, such as `lambda: Net()`, and is a "
                f"{type(make_model).__name__}."
            )
        self._make_model = make_model
        with generators_preserved(torch.device("cpu")):
            model = make_model()
        self.device = _device_of(model)
        self.widens = any(map(is_16_bit, model.parameters()))
        del model
        self._shapes: dict[str, torch.Size] = {}
        pair = []
        for _ in range(2):
            with generators_preserved(self.device):
                seed_host(seed)
                pair.append(self())
        _check_twins(*pair)

    def __call__(self) -> nn.Module:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(torch.initial_seed())
        model = widened(self._make_model())
        shapes = {name: weight.shape for name, weight in model.named_parameters() if not nn.parameter.is_lazy(weight)}
        self._shapes = self._shapes or shapes
        if name := first_difference(self._shapes, shapes):
            raise UserError(f"The models from make_model differ in the shape of {name}. Members must have one shape.")
        return model


def _device_of(model: object) -> torch.device:
    if not isinstance(model, nn.Module):
        raise UserError(f"make_model gave a {type(model).__name__}. It must give a torch.nn.Module.")
    devices = {weight.device for weight in model.parameters()}
    if len(devices) != 1:
        found = f"them on {' and '.join(sorted(map(str, devices)))}" if devices else "none"
        raise UserError(f"A member needs its parameters on one device, and the model from make_model has {found}.")
    return devices.pop()


def _check_twins(first: nn.Module, second: nn.Module) -> None:
    """Check that one seed gives equal and separate models, since trials and `member` build them again."""
    theirs = named_tensors(second)
    for name, tensor in named_tensors(first).items():
        if tensor is theirs.get(name):
            raise UserError(
                f"Every model from make_model has the very same {name}, and members can share nothing. "
                "Build it inside make_model, or take a copy.deepcopy there."
            )
    for name, weight in () if is_lazy(first) else first.named_parameters():
        if not torch.equal(weight, theirs[name]):
            raise UserError(
                f"make_model gave two different {name} for one seed. Let it draw from torch's global generator, and "
                "keep no count of its calls: it is called more than once for a member."
            )
