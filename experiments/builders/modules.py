"""The `model` group."""

from typing import Any

from lockstep.core.errors import UserError, nearest
from lockstep.experiments.builders.hugging_face import hf_spec
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.model import CustomModel, Gemm, Gpt, Hf, Timm
from lockstep.modules.spec import ModelSpec
from lockstep.replicas.layout import is_sharded, shards_of

_BUILT_IN = {"mlp": "lockstep.models.mlp.MLP", "lenet": "lockstep.models.lenet.LeNet", "vit": "lockstep.models.vit.ViT"}


def model_spec(config: Config, data_info: dict[str, Any]) -> ModelSpec:
    """The plain model for the data that `data_info` describes."""
    model = config.model
    shape = tuple(data_info["input_shape"])
    outputs = _outputs(data_info)
    offered = {"input_shape": shape, "num_classes": outputs}
    if isinstance(model, CustomModel):
        if len(data_info["label_shape"]) > 1:  # such labels do not say how many outputs they need
            del offered["num_classes"]
        if data_info["vocabulary"]:
            offered["vocab_size"] = data_info["vocabulary"]["size"]
        arguments = arguments_for("model", import_target("model", model), model, offered)
        return ModelSpec(model.target or "", arguments, model.file)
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
        return ModelSpec("lockstep.models.gpt.GPT", {"vocab_size": outputs} | model.model_dump(exclude={"name"}))
    if isinstance(model, Gemm):
        layout = config.layout.built(config.train.accumulate)
        shards = max(shards_of(layout, "W")) + 1 if is_sharded(layout, "W") else None
        if model.columns % (shards or 1):
            raise UserError(f"model.columns={model.columns} does not divide into {shards} shards. Change one of them.")
        return ModelSpec(
            "lockstep.models.gemm.Gemm", {"input_shape": shape, "columns": model.columns, "shards": shards}
        )
    return ModelSpec(_BUILT_IN[model.name], offered | model.model_dump(exclude={"name"}))


def _outputs(data_info: dict[str, Any]) -> int:
    """A custom task's labels of one axis are taken to have an entry for each output."""
    if data_info["task"] == "classification":
        return len(data_info["classes"])
    if data_info["task"] == "language":
        return data_info["vocabulary"]["size"]
    return data_info["label_shape"][0] if len(data_info["label_shape"]) == 1 else 1


def chosen_output(config: Config) -> int | str | None:
    return config.model.output if isinstance(config.model, CustomModel) else None


def _timm(model: Timm, shape: tuple[int, ...], outputs: int) -> ModelSpec:
    try:
        import timm
    except ImportError as error:
        raise UserError("model=timm needs timm: pip install 'lockstep-lab[timm]'") from error
    if not timm.is_model(model.name):
        raise UserError(
            f"timm has no model {model.name}. Nearest: model.name={nearest(model.name, timm.list_models())}"
        )
    if model.pretrained and not timm.models.is_model_pretrained(model.name.partition(".")[0]):
        raise UserError(f"timm has no weights for {model.name}. Choose another model, or set model.pretrained=false.")
    arguments = {"model_name": model.name, "pretrained": model.pretrained, "in_chans": shape[0], "num_classes": outputs}
    if getattr(timm.models.get_pretrained_cfg(model.name.partition(".")[0]), "fixed_input_size", False):
        arguments["img_size"] = shape[1:]
    return ModelSpec("lockstep.models.zoo.from_timm", arguments | (model.model_extra or {}))
