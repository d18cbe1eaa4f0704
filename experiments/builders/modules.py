"""The `model` group."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from experiments import schema
from lockstep.errors import UserError, nearest
from models.lenet import LeNet
from models.mlp import MLP
from models.vit import ViT

_BUILT_IN: dict[str, Callable[..., nn.Module]] = {"mlp": MLP, "lenet": LeNet, "vit": ViT}


def model_factory(config: schema.Config) -> Callable[[int], nn.Module]:
    """A function from a seed to a new model on the CPU, as `torch.manual_seed` and the constructor would give it."""
    model = config.model
    offered = {"input_shape": tuple(config.data.shape), "num_classes": config.data.classes}
    if isinstance(model, schema.CustomModel):
        constructor = _import_target(model.target or "", model.file)
        arguments = _arguments(constructor, offered, model.model_extra or {})
    else:
        constructor, arguments = _BUILT_IN[model.name], offered | model.model_dump(exclude={"name"})

    def create(seed: int) -> nn.Module:
        torch.default_generator.manual_seed(seed)
        if not isinstance(module := constructor(**arguments), nn.Module):
            raise UserError(f"model._target_ gave a {type(module).__name__}. It must give a torch.nn.Module.")
        return module

    return create


def _import_target(target: str, file: str | None) -> Callable[..., Any]:
    module_name, _, name = target.rpartition(".")
    if not module_name and not file:
        raise UserError(f"model._target_={target} names no module. Write module.{target}, or add model.file=PATH.")
    try:
        module = _import_file(Path(file)) if file else importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"Cannot import model._target_={target}: {error}. Run from its folder, or add model.file=PATH."
        ) from error
    if not callable(getattr(module, name, None)):
        raise UserError(
            f"{module.__file__} has no class {name}. Nearest: {nearest(name, vars(module))}. "
            "If you meant another file, add model.file=PATH."
        )
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_lockstep_custom_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"model.file={path} is not a Python file. Give the path of a .py file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _arguments(constructor: Callable[..., Any], offered: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(constructor)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters} | given
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"model._target_ takes {signature}: {error}. Pass arguments as +model.KEY=VALUE.") from error
    return arguments
