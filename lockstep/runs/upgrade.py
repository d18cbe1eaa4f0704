"""Reading what an earlier format stored as today's. Nothing here imports torch.

A new config key needs a line here, with the value that means what runs did before it existed.
"""

from typing import Any

_NEW_IN_FORMAT_3 = (
    *("data.preparation", "model.allow_random", "model.aux_loss", "optimizer.flatten", "train.restore_best"),
    *("train.sync_batchnorm", "train.split_loss", "train.fp32_weights", "train.frozen_dropout"),
    *("precision.convolutions", "data.reading"),
)
# Where a command leaves one of these at `auto`, a stored run goes on with its own value.
KEPT_WHEN_AUTO = ("train.eval_every", "train.log_every", "data.ids", "data.dates", "data.scaling", *_NEW_IN_FORMAT_3)
_FORMAT_1_MODELS = {f"models.{name}" for name in ("gemm", "layers", "lenet", "mlp", "vit", "zoo")}
_ADDED_KEYS: dict[str, Any] = {
    "task": "auto",
    "allow_changed_code": False,
    "data.shrink_until": 0.0,
    "data.shrink": 0.75,
    "data.duplicates": "auto",
    "model.allow_random": "auto",
    **dict.fromkeys(("schedule.cooldown", "schedule._target_", "schedule.file")),
    "schedule.every": "auto",
    "engine.reduce_micro_batches": True,
    "train.checkpoint_minutes": None,
    "train.deterministic": False,
    "train.sync_batchnorm": False,
    "train.drop_last": False,
    "train.split_loss": True,
    **dict.fromkeys(("train.fp32_weights", "train.frozen_dropout", "train.restore_best"), False),
    **dict.fromkeys(("model.freeze", "model.init_from", "optimizer.groups", "train.patience", "train.class_weights")),
}
_QUANTIZED = {"convolutions": False, "linear_only": True, "rules": []}
_ADDED_BY_PRECISION: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("fp8", "fp8_current", "fp8_rowwise"), _QUANTIZED),
    **dict.fromkeys(("mxfp8", "mxfp4"), _QUANTIZED | {"scale_rule": "mx_ceil"}),
}
_ADDED_BY_MODEL: dict[str, dict[str, Any]] = {"gpt": {"token_shift": False}, "cnn": {"average_shifts": False}}
_LEGACY = {"preparation": "legacy"}
_CSV = {"header": True, "skip_unlabelled": False, "ids": "keep", "dates": "none", "scaling": "standard"}
_ADDED_BY_NAME: dict[str, dict[str, dict[str, Any]]] = {
    "data": {
        **dict.fromkeys(("folder", "shakespeare"), _LEGACY),
        "custom": _LEGACY | {"collate": None, "reading": "once"},
        "csv": _CSV | _LEGACY,
        "text": _LEGACY | {"field": "text"},
    },
    "precision": _ADDED_BY_PRECISION,
    "optimizer": {"muon": {"flatten": True}},
    "search": {"optuna": {"rungs": 0, "factor": 3}},
    "accelerator": {"cuda": {"tf32": False}},
    "launcher": {
        **{name: {"timeout": 600} for name in ("local", "torchrun", "deepspeed", "slurm")},
        "fused": {"nproc": 1, "stack": True, "max_restarts": 0, "timeout": 600},
    },
}


def upgrade_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    upgraded = dict(config)
    if isinstance(model := upgraded.get("model"), dict) and model.get("library") == "transformers":
        upgraded["model"] = {"allow_random": True, "aux_loss": False} | model
    for key, value in _ADDED_KEYS.items():
        _set_default(upgraded, key.split("."), value)
    for group, added in _ADDED_BY_NAME.items():
        section = upgraded.get(group)
        if isinstance(section, dict):
            upgraded[group] = added.get(str(section.get("name")), {}) | section
    upgraded.setdefault("objective", dict.fromkeys(("_target_", "file")))
    upgraded.setdefault("custom_metric", dict.fromkeys(("_target_", "file", "better")))
    model = upgraded.get("model")
    is_pretrained = isinstance(model, dict) and model.get("library") == "timm" and model.get("pretrained")
    upgraded.setdefault("normalize_images", "data" if is_pretrained else "auto")
    if isinstance(model, dict) and "library" not in model:
        upgraded["model"] = _ADDED_BY_MODEL.get(str(model.get("name")), {}) | model
    if version == 1 and isinstance(model, dict) and _names_a_moved_model(model):
        upgraded["model"] = model | {"_target_": f"lockstep.{model['_target_']}"}
    return upgraded


def with_defaults_of(version: int, config: dict[str, Any]) -> dict[str, Any]:
    """Today's config, with an earlier format's values for the keys whose defaults have changed since."""
    convolutions = config["precision"].get("convolutions") is True
    for group, name in (key.split(".") for key in _NEW_IN_FORMAT_3):
        config = config | {group: {key: value for key, value in config[group].items() if key != name}}
    if version == 2:
        return upgrade_config(config | {"precision": config["precision"] | {"convolutions": convolutions}}, 2)
    sections = {
        "train": {"eval_every": None, "log_every": 100},
        "data": _ADDED_BY_NAME["data"].get(config["data"]["name"], {}),
        "precision": {"linear_only": not convolutions, "convolutions": convolutions},
    }
    earlier = config | {name: config[name] | values for name, values in sections.items()}
    del earlier["normalize_images"]
    return upgrade_config(earlier, 2)


def _set_default(section: dict[str, Any], path: list[str], value: Any) -> None:
    if len(path) == 1:
        section.setdefault(path[0], value)
    elif isinstance(section.get(path[0]), dict):
        _set_default(section[path[0]], path[1:], value)


def _names_a_moved_model(model: dict[str, Any]) -> bool:
    """Whether a `model` section names one of the modules that format 1 imported from Lockstep's own `models`."""
    return not model.get("file") and str(model.get("_target_")).rpartition(".")[0] in _FORMAT_1_MODELS


def upgrade_data_info(info: dict[str, Any]) -> dict[str, Any]:
    """In format 1 a model got one float32 tensor, and the task followed from the labels."""
    task = "classification" if info["classes"] else "regression" if info["target"] else "unlabelled"
    inputs = [{"path": [], "shape": info["input_shape"], "dtype": "float32"}]
    without_text: dict[str, Any] = {"vocabulary": None, "largest_id": 0, "text_columns": []}
    return {"inputs": inputs, "task": task, "label_shape": [], "clipping": None, "header": [], **without_text} | info
