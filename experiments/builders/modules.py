"""The `model` group: our models, timm's, those of transformers, and the user's."""

import inspect
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.core.errors import UserError, import_extra, nearest
from lockstep.data.dataset import DataSet
from lockstep.data.vocabulary import load_tokenizer
from lockstep.engines.memory import free_bytes, too_large, weight_bytes, within_memory
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.model import AnyModel, CustomModel, GemmSection, Gpt, Hf, Timm
from lockstep.experiments.schema.precision import Quantized
from lockstep.models.hugging_face import load_config
from lockstep.modules.spec import ModelSpec
from lockstep.precision.policy import Precision
from lockstep.replicas.layout import is_sharded, shards_of

_BUILT_IN = {
    "mlp": "lockstep.models.mlp.MLP",
    "lenet": "lockstep.models.lenet.LeNet",
    "cnn": "lockstep.models.cnn.CNN",
    "vit": "lockstep.models.vit.ViT",
}
_TUNING_KEYS = ("freeze", "init_from")
_NO_ARGUMENTS = {"name", "allow_random", *_TUNING_KEYS}
_DEPTH_KEYS = ("depth", "n_layer", "n_layers", "num_layers", "num_hidden_layers")  # ours, timm's and transformers'
_DEEP = 200  # blocks, beside which two more models of one and two cost nothing
_LEAST_COVERAGE = 0.7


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
        return _hf(model, data_info, outputs)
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
    timm = import_extra("timm", "timm", "model=timm")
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


def _hf(model: Hf, data_info: dict[str, Any], outputs: int) -> ModelSpec:
    """A causal language model where the labels are next tokens, and otherwise a sequence classifier."""
    task = data_info["task"]
    changes = model.arguments
    ids = next((each for each in data_info["inputs"] if each["path"] == ["input_ids"]), data_info["inputs"][0])
    if task == "unlabelled" or "range" not in ids or len(ids["shape"]) != 1:
        raise UserError(
            "model=hf needs texts or token ids, with labels. Let the Dataset give (text, label), next-token pairs, "
            "or dicts with input_ids and labels."
        )
    if task == "custom" and data_info["label_shape"] == ids["shape"]:
        raise UserError(
            "model=hf is a causal language model or a sequence classifier, and the Dataset has a label for each token "
            "that is not taken for the next token. If it is, add task=language. Otherwise use model=custom."
        )
    config = load_config(model.name, changes).get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    if positions and 0 < positions < ids["shape"][0]:
        raise UserError(
            f"A sample has {ids['shape'][0]:,} tokens, and {model.name} has {positions:,} positions. "
            "Lower data.context or, for texts with labels, model.max_length."
        )
    if data_info["largest_id"] >= config.vocab_size:
        raise UserError(
            f"The data has the id {data_info['largest_id']:,}, and the vocabulary of {model.name} has "
            f"{config.vocab_size:,} tokens. Encode it with the model's own tokenizer."
        )
    if data_info["text_columns"] and config.pad_token_id is None:  # by which a decoder finds a text's last token
        tokenizer = load_tokenizer(data_info["vocabulary"]["tokenizer"])
        changes["pad_token_id"] = tokenizer.eos_token_id if tokenizer.pad_token is None else tokenizer.pad_token_id
    labels = data_info["classes"] if task == "classification" else [f"LABEL_{number}" for number in range(outputs)]
    arguments = {"name": model.name, "pretrained": model.pretrained, "changes": changes}
    arguments |= {"aux_loss": bool(model.aux_loss), "allow_random": model.allow_random is True}
    return ModelSpec(
        "lockstep.models.hugging_face.from_transformers", arguments | {"labels": None if task == "language" else labels}
    )


def with_own_labels(data: DataSet, model: Hf, may_add: bool) -> DataSet:
    """Number the classes as the model's head does, wherever it knows their names in any letter case.

    If it knows them all and others too, and `may_add`, those become classes without samples, so that the head fits.
    """
    labels = [str(label) for _, label in sorted(load_config(model.name, model.arguments).id2label.items())]
    places = {label.casefold(): place for place, label in enumerate(labels)}
    known = {name: places[name.casefold()] for name in data.classes if name.casefold() in places}
    fits = len(data.classes) == len(labels) or (may_add and len(known) == len(data.classes))
    if not fits or len(set(known.values())) < len(known):
        return data
    free = (place for place in range(len(labels)) if place not in known.values())
    numbers = [known[name] if name in known else next(free) for name in data.classes]
    names = dict(enumerate(labels)) | dict(zip(numbers, data.classes, strict=True))
    return data.with_classes(list(names.values()), numbers)


def keep_files(model: AnyModel, data: DataSet, folder: Path) -> None:
    """The model's config and the tokenizer, so that using a run needs neither the hub nor the folder it came from."""
    try:
        if isinstance(model, Hf):
            load_config(model.name, model.arguments).save_pretrained(folder)
        if data.vocabulary and data.vocabulary.tokenizer:
            data.vocabulary.loaded.save_pretrained(folder)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}. Make room or grant access.") from error


def check_depth(config: Config, data_info: dict[str, Any]) -> None:
    """Refuse a model that is too deep for the memory, which would take minutes to find out by building it.

    A user's own constructor may mean anything by such a key, and is stopped only when it has filled the memory.
    """
    keys = {} if isinstance(config.model, CustomModel) else config.model.model_dump()
    has_all_gradients = not (config.model.freeze or config.engine.name == "fsdp" or config.zero_stage == 3)
    for key in _DEPTH_KEYS:
        if isinstance(depth := keys.get(key), int) and depth > _DEEP:
            needed = 0
            with suppress(Exception):  # the real constructor meets any fault again, and tells it
                one, two = (_bytes_at(config, data_info, key, blocks) for blocks in (1, 2))
                needed = (one + (depth - 1) * (two - one)) * (2 if has_all_gradients else 1)
            if needed > (free := free_bytes(host := torch.device("cpu"))):
                raise too_large(f"{needed / 2**30:,.1f} GiB at model.{key}={depth}", free, host)


def _bytes_at(config: Config, data_info: dict[str, Any], key: str, blocks: int) -> int:
    changes = {key: blocks} | ({"pretrained": False} if hasattr(config.model, "pretrained") else {})
    shallow = config.model_copy(update={"model": config.model.model_copy(update=changes)})
    with within_memory():
        return sum(map(weight_bytes, model_spec(shallow, data_info)().parameters()))


def sparing_the_head(precision: Precision, config: Config, spec: ModelSpec) -> Precision:
    """Leave a language model's head unquantised, as the published recipes do, unless it has 30% of the weights."""
    chosen = config.precision
    if not (isinstance(config.model, Gpt | Hf) and isinstance(chosen, Quantized) and chosen.include is None):
        return precision
    if isinstance(config.model, Hf):
        spec = replace(spec, arguments=spec.arguments | {"pretrained": False})
    with torch.device("meta"):
        model: Any = spec()
    head = model.head if isinstance(config.model, Gpt) else model.get_output_embeddings()
    sizes = {
        name: sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim > 1)
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding)
    }
    for name, module in model.named_modules():
        if module is head and 1 - sizes[name] / sum(sizes.values()) > _LEAST_COVERAGE:
            return replace(precision, exclude=(*precision.exclude, name))
    return precision
