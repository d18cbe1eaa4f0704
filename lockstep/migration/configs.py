"""Reading a config that an earlier format stored as today's.

A new config key needs a line here, with the value that means what runs did before it existed.
"""

from typing import Any

from lockstep.core.trees import named_leaves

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
_QUANTIZED_IN_FORMAT_2 = {"named_only": True, "attention": False, "grouped_kernel": False}
_ADDED_BY_PRECISION: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("fp8", "fp8_current", "fp8_rowwise"), _QUANTIZED),
    **dict.fromkeys(("mxfp8", "mxfp4"), _QUANTIZED | {"scale_rule": "mx_ceil"}),
}
_ADDED_BY_MODEL: dict[str, dict[str, Any]] = {
    "gpt": {"token_shift": False, "experts": 0, "active_experts": 2, "balancing": 0.01},
    "cnn": {"average_shifts": False},
}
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
    upgraded = {group: dict(section) if isinstance(section, dict) else section for group, section in config.items()}
    sections = {group: section for group, section in upgraded.items() if isinstance(section, dict)} | {"": upgraded}
    model = sections.get("model", {})
    added: dict[str, Any] = {
        group: by_name.get(str(sections.get(group, {}).get("name")), {}) for group, by_name in _ADDED_BY_NAME.items()
    }
    if model.get("library") == "transformers":
        added["model"] = {"allow_random": True, "aux_loss": False}
    elif "library" not in model:
        added["model"] = _ADDED_BY_MODEL.get(str(model.get("name")), {})
    added["normalize_images"] = "data" if model.get("library") == "timm" and model.get("pretrained") else "auto"
    for key, value in (_ADDED_KEYS | named_leaves(added, ".")).items():
        group, _, name = key.rpartition(".")
        sections.get(group, {}).setdefault(name, value)
    if "linear_only" in sections.get("precision", ()):
        upgraded["precision"] = _QUANTIZED_IN_FORMAT_2 | sections["precision"]
    upgraded.setdefault("objective", dict.fromkeys(("_target_", "file")))
    upgraded.setdefault("custom_metric", dict.fromkeys(("_target_", "file", "better")))
    if version == 1 and not model.get("file") and str(model.get("_target_")).rpartition(".")[0] in _FORMAT_1_MODELS:
        model["_target_"] = f"lockstep.{model['_target_']}"
    return upgraded
