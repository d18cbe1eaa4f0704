"""Refusing what cannot be right, before torch is imported, with the key and the nearest thing that works."""

import math
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from experiments import schema
from experiments.schema import Config
from lockstep.errors import UserError, nearest
from lockstep.trees import named_leaves

_PHRASES = {
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list such as [1,2]",
}


def validate(values: dict[str, Any]) -> Config:
    for group in ("model", "data", "optimizer", "precision", "accelerator", "launcher"):
        if not isinstance(values.get(group), dict):
            raise UserError(f"{group} is missing. Use {group}=CHOICE; --help lists the choices.")
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        by_key: dict[str, list[ErrorDetails]] = {}
        for detail in error.errors():
            by_key.setdefault(_key(detail, values), []).append(detail)
        raise UserError("\n".join(_explain(key, details, values) for key, details in by_key.items())) from None
    if conflicts := [*_model_conflicts(config), *_training_conflicts(config), *_precision_conflicts(config)]:
        raise UserError("\n".join(conflicts))
    return config


def _key(detail: ErrorDetails, values: Any) -> str:
    """pydantic's path also names the branches of unions. Keep the parts that are keys."""
    parts = []
    for part in detail["loc"]:
        if isinstance(values, dict) and part in values:
            parts.append(str(part))
            values = values[part]
    if detail["type"] == "missing":
        parts.append(str(detail["loc"][-1]))
    return ".".join(parts)


def _explain(key: str, details: list[ErrorDetails], values: dict[str, Any]) -> str:
    kind, given = details[0]["type"], details[0]["input"]
    if kind == "extra_forbidden":
        others = [name for name in named_leaves(values, ".") if name != key and not name.startswith(f"{key}.")]
        return f"There is no key {key}. Nearest: {nearest(key, others)}"
    if kind == "missing":
        group = key.partition(".")[0]
        return f"{key} is missing. Give it a value or, in place of setting {group}.name, use {group}=CHOICE."
    if kind.startswith("union_tag") or (key.endswith(".name") and key != "schedule.name"):
        group = key.removesuffix(".name")
        return f"{group}.name is set by the choice of group. Use {group}=CHOICE; --help lists the choices."
    phrases = (_PHRASES.get(d["type"]) or re.sub(r"^\w+ should (be )?", "", d["msg"]) for d in details)
    wanted = " or ".join(dict.fromkeys(phrases)).replace("1" + "0" * 38, "1e38")
    verb = "must" if wanted.startswith("have") else "must be"
    message = f"{key} {verb} {wanted}, not {given!r}."
    choices = [c for d in details if d["type"] == "literal_error" for c in re.findall(r"'(.*?)'", d["ctx"]["expected"])]
    return f"{message} Nearest: {key}={nearest(given, choices)}" if choices and isinstance(given, str) else message


def _nearest_divisor(number: int, wanted: int) -> int:
    return min((d for d in range(1, min(number, 2 * wanted) + 1) if number % d == 0), key=lambda d: abs(d - wanted))


def _model_conflicts(config: Config) -> Iterator[str]:
    model, data = config.model, config.data
    sides = data.shape[1:]
    if isinstance(model, schema.CustomModel) and model.target is None:
        yield "model=custom needs a class: add model._target_=my_module.MyNet."
    if isinstance(model, schema.LeNet | schema.ViT) and not sides:
        yield f"model={model.name} needs images, and data={data.name} has none. Use data=digits or model=mlp."
    elif isinstance(model, schema.LeNet) and min(sides) < 4:
        yield f"model=lenet pools twice, so data.shape needs sides of at least 4, not {sides}."
    elif isinstance(model, schema.ViT):
        sides = [math.ceil(side / 2 ** len(model.backbone)) for side in sides]
        if any(side % model.patch for side in sides):
            yield (
                f"model.patch={model.patch} does not divide the {sides[0]}x{sides[1]} input. "
                f"Nearest: model.patch={_nearest_divisor(math.gcd(*sides), model.patch)}"
            )
        if model.width % model.heads:
            yield (
                f"model.heads={model.heads} does not divide model.width={model.width}. "
                f"Nearest: model.heads={_nearest_divisor(model.width, model.heads)}"
            )
        if model.width * model.mlp_ratio < 1:
            yield f"model.mlp_ratio={model.mlp_ratio} leaves the MLP no units. Use at least {1 / model.width:g}."
        if not model.head and model.width != data.classes:
            yield f"model.head=false makes the class token the class scores, so it needs model.width={data.classes}."
        if model.checkpointing and len(config.ensemble.members) > 1:
            yield "vmap cannot recompute activations, so an ensemble needs model.checkpointing=false."


def _training_conflicts(config: Config) -> Iterator[str]:
    data, train, ensemble = config.data, config.train, config.ensemble
    if len(data.shape) < 3 and (data.crop or data.flip):
        yield f"data.crop and data.flip need images, and data={data.name} has none. Use data.mixup."
    elif data.crop >= min(data.shape[1:] or [1]) and data.crop:
        yield f"data.crop={data.crop} can move the whole image out of sight. Use less than {min(data.shape[1:])}."
    if train.batch_size % train.accumulate:
        yield (
            f"train.accumulate={train.accumulate} does not divide train.batch_size={train.batch_size}, which counts "
            f"all micro-batches. Nearest: train.accumulate={_nearest_divisor(train.batch_size, train.accumulate)}"
        )
    if isinstance(config.optimizer, schema.Sgd) and config.optimizer.nesterov and not config.optimizer.momentum:
        yield "optimizer.nesterov=true needs momentum: add optimizer.momentum=0.9."
    if ensemble.sampling == "kfold" and ensemble.size < 2:
        yield "ensemble.sampling=kfold has a fold for each member, so it needs at least two: add ensemble.size=5."
    if ensemble.member is not None and ensemble.member >= ensemble.size:
        yield f"ensemble.member={ensemble.member} is not in the ensemble. The last is {ensemble.size - 1}."
    if config.search and not data.val_fraction:
        yield "A search would fit itself to the test data. Give it a validation split: data.val_fraction=0.2."


def _precision_conflicts(config: Config) -> Iterator[str]:
    precision = config.precision
    if precision.name == "fp32" and precision.backend == "emulated":
        yield "precision.backend=emulated has nothing to emulate in fp32. Name a precision, such as precision=fp8."
    if precision.level and precision.name not in ("fp8", "fp8_current"):
        yield f"precision.level needs one scale a tensor, unlike {precision.name}. Use precision=fp8 or fp8_current."
    if precision.level in ("O2", "O3") and isinstance(config.optimizer, schema.Sgd):
        yield f"precision.level={precision.level} shrinks Adam's moments, and SGD has none. Use O1 or optimizer=adamw."
    if isinstance(precision, schema.LossScaled) and not precision.dynamic:
        for key in ("initial_scale", "growth_interval", "hysteresis"):
            if getattr(precision, key) is not None:
                yield f"precision.{key} needs precision.loss_scale=dynamic. Add that, or set precision.{key}=null."
    if not isinstance(precision, schema.Quantized):
        return
    if (precision.format == "e2m1") != (precision.name == "mxfp4"):
        fits = "e2m1" if precision.name == "mxfp4" else "e4m3"
        yield f"precision.format={precision.format} does not fit {precision.name}. Nearest: precision.format={fits}"
    if precision.backend == "torch" and (precision.name == "mxfp4" or len(config.ensemble.members) > 1):
        yield "precision.backend=torch has no four-bit products, and none for an ensemble. Set it to emulated."
