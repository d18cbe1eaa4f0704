"""model=hf, and the files of transformers that a run keeps."""

from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.data.dataset import DataSet
from lockstep.data.vocabulary import load_tokenizer
from lockstep.experiments.schema.model import AnyModel, Hf
from lockstep.models.hugging_face import load_config
from lockstep.modules.spec import ModelSpec


def hf_spec(model: Hf, data_info: dict[str, Any], outputs: int) -> ModelSpec:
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
