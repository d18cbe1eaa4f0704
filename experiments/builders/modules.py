"""The `model` group."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError, nearest
from lockstep.experiments.builders.hugging_face import hf_spec
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.model import AnyModel, CustomModel, GemmSection, Gpt, Hf, Timm
from lockstep.modules.spec import ModelSpec
from lockstep.replicas.layout import is_sharded, shards_of

_BUILT_IN = {
    "mlp": "lockstep.models.mlp.MLP",
    "lenet": "lockstep.models.lenet.LeNet",
    "cnn": "lockstep.models.cnn.CNN",
    "vit": "lockstep.models.vit.ViT",
}
_TUNING_KEYS = ("freeze", "init_from")
_NO_ARGUMENTS = {"name", "allow_random", *_TUNING_KEYS}


def model_spec(config: Config, data_info: dict[str, Any]) -> ModelSpec:
    """The plain model for the data that `data_info` describes."""
    return replace(_constructor(config, data_info), fp32_weights=config.train.fp32_weights is not False)


def _constructor(config: Config, data_info: dict[str, Any]) -> ModelSpec:
    model = config.model
    shape = tuple(data_info["input_shape"])
    outputs = output_count(data_info)
    offered = {"input_shape": shape, "num_classes": outputs}
    if isinstance(model, CustomModel):
        if len(data_info["label_shape"]) > 1:  # such labels do not say how many outputs they need
            del offered["num_classes"]
        if data_info["vocabulary"]:
            offered["vocab_size"] = data_info["vocabulary"]["size"]
        own = for_the_constructor(model)
        arguments = arguments_for("model", import_target("model", model), model, offered | own)
        return ModelSpec(model.target or "", arguments | own, model.file)
    if isinstance(model, Timm):
        return _timm(model, shape, outputs)
    if isinstance(model, Hf):
        return hf_spec(model, data_info, outputs)
    if isinstance(model, Gpt):
        if data_info["task"] != "language":
            raise UserError(
                "model=gpt predicts next tokens, and the Dataset's labels are not taken for those. Give pairs "
                "(ids[:-1], ids[1:]) or dicts with input_ids and labels; with a loss of your own, add task=language."
            )
        return ModelSpec("lockstep.models.gpt.GPT", {"vocab_size": outputs} | model.model_dump(exclude=_NO_ARGUMENTS))
    if isinstance(model, GemmSection):
        layout = config.layout.built(config.train.accumulate)
        shards = max(shards_of(layout, "W")) + 1 if is_sharded(layout, "W") else None
        if model.columns % (shards or 1):
            raise UserError(f"model.columns={model.columns} does not divide into {shards} shards. Change one of them.")
        return ModelSpec(
            "lockstep.models.gemm.Gemm", {"input_shape": shape, "columns": model.columns, "shards": shards}
        )
    return ModelSpec(_BUILT_IN[model.name], offered | model.model_dump(exclude=_NO_ARGUMENTS))


def output_count(data_info: dict[str, Any]) -> int:
    """A custom task's labels of one axis are taken to have an entry for each output."""
    if data_info["task"] == "classification":
        return len(data_info["classes"])
    if data_info["task"] == "language":
        return data_info["vocabulary"]["size"]
    return data_info["label_shape"][0] if len(data_info["label_shape"]) == 1 else 1


def for_the_constructor(model: AnyModel) -> dict[str, Any]:
    """A user's constructor keeps the keys of fine-tuning that it has arguments for, as in `+model.freeze=true`."""
    given = {key: value for key in _TUNING_KEYS if (value := getattr(model, key)) is not None}
    if not (given and isinstance(model, CustomModel)):
        return {}
    parameters = inspect.signature(import_target("model", model)).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in given.items() if key in parameters or (takes_any and type(value) is bool)}


def frozen_patterns(config: Config) -> list[str]:
    given = config.model.freeze
    if given is None or "freeze" in for_the_constructor(config.model):
        return []
    return [str(pattern) for pattern in (given if isinstance(given, list) else [given])]


def init_from(config: Config) -> Path | None:
    given = config.model.init_from
    return None if given is None or "init_from" in for_the_constructor(config.model) else Path(str(given)).expanduser()


def chosen_output(config: Config) -> int | str | None:
    return config.model.output if isinstance(config.model, CustomModel) else None


def _timm(model: Timm, shape: tuple[int, ...], outputs: int) -> ModelSpec:
    try:
        import timm
    except ImportError as error:
        raise UserError("model=timm needs timm: pip install 'lockstep-lab[timm]'") from error
    name = model.name.removeprefix("timm/")  # as the hub lists it
    known = timm.list_pretrained() if "." in name else timm.list_models()
    if not timm.is_model(name) or ("." in name and name not in timm.list_models(include_tags=True)):
        raise UserError(f"timm has no model {name}. Nearest: model.name={nearest(name, known)}")
    if model.pretrained and not timm.models.is_model_pretrained(name.partition(".")[0]):
        raise UserError(f"timm has no weights for {model.name}. Choose another model, or set model.pretrained=false.")
    arguments = {"model_name": name, "pretrained": model.pretrained, "in_chans": shape[0], "num_classes": outputs}
    if getattr(timm.models.get_pretrained_cfg(name.partition(".")[0]), "fixed_input_size", False):
        arguments["img_size"] = shape[1:]
    return ModelSpec("lockstep.models.zoo.from_timm", arguments | model.arguments)
