"""Reading the configs and the other records that an earlier format stored as today's.

A run or a sweep keeps the defaults and recipes that it began with, so that the command that began it resumes it.
A new config key needs a line here, with the value that means what runs did before it existed.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from lockstep.core.files import file_digest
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
    "train.allow_side_effects": False,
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
earlier_digest = file_digest  # format 2 knew code by its bytes
_NEW_IN_FORMAT_3 = (
    *("data.preparation", "model.allow_random", "model.aux_loss", "optimizer.flatten", "train.restore_best"),
    *("train.sync_batchnorm", "train.split_loss", "train.fp32_weights", "train.frozen_dropout"),
    *("precision.convolutions", "data.reading"),
)
# Where a command leaves one of these at `auto`, a stored run goes on with its own value.
_KEPT_WHEN_AUTO = (
    *("train.eval_every", "train.log_every", "data.ids", "data.dates", "data.scaling", "normalize_images"),
    *_NEW_IN_FORMAT_3,
)
_FEWER_LAYERS = ("precision.linear_only", "precision.named_only")
# For each recipe whose settings have changed, a key's earlier value and today's.
_RETUNED: dict[str, dict[str, tuple[Any, Any]]] = {
    "shakespeare": {
        "model.width": (96, 80),
        "model.heads": (3, 2),
        "data.context": (64, 128),
        "optimizer.lr": (0.03, 0.035),
        "optimizer.weight_decay": (0.05, 0.04),
        "optimizer.momentum": (0.9, 0.85),
    },
    "cifar_speedrun": {
        "model.average_shifts": (False, True),
        "data.crop": (0, 1),
        "data.shrink_until": (0.0, 0.6),
        "train.epochs": (5, 12),
        "train.batch_size": (250, 400),
        "optimizer.lr": (0.12, 0.13),
        "optimizer.weight_decay": (0.05, 0.04),
        "optimizer.adamw_lr": (0.02, 0.03),
    },
    # This stands apart because a command that names its precision has the same one now as then.
    "cifar_speedrun's precision": {"data.shrink_until": (0.0, 0.6), "precision.name": ("fp32", "bf16")},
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
        upgraded["precision"] = _QUANTIZED_IN_FORMAT_2 | {"accumulator": "fp32"} | sections["precision"]
    upgraded.setdefault("objective", dict.fromkeys(("_target_", "file")))
    upgraded.setdefault("custom_metric", dict.fromkeys(("_target_", "file", "better")))
    if version == 1 and not model.get("file") and str(model.get("_target_")).rpartition(".")[0] in _FORMAT_1_MODELS:
        model["_target_"] = f"lockstep.{model['_target_']}"
    return upgraded


def upgrade_data_info(info: dict[str, Any]) -> dict[str, Any]:
    """In format 1 a model got one float32 tensor, and the task followed from the labels."""
    task = "classification" if info["classes"] else "regression" if info["target"] else "unlabelled"
    inputs = [{"path": [], "shape": info["input_shape"], "dtype": "float32"}]
    without_text: dict[str, Any] = {"vocabulary": None, "largest_id": 0, "text_columns": []}
    return {"inputs": inputs, "task": task, "label_shape": [], "clipping": None, "header": [], **without_text} | info


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in what sweep.json has gained since format 1."""
    jobs = [{"folder": str(number), "rungs": {}} | job for number, job in enumerate(stored["jobs"])]
    return {"first_format": stored["format_version"]} | stored | {"jobs": jobs}


def upgrade_verdict(report: dict[str, Any]) -> dict[str, Any]:
    """An earlier verdict compared losses at one length, and knew less about each side."""
    side = dict.fromkeys(("precision", "samples_per_parameter", "tokens_per_parameter"))
    finding = dict.fromkeys(("reason", "coverage", "gap_unquantized", "interval_unquantized", "more_data"))
    sides = {"baseline": side | report["baseline"], "candidates": [side | finding | of for of in report["candidates"]]}
    return {"metric": "loss", "across": None, "tune": None, "script": False} | report | sides


def upgrade_notes(notes: dict[str, Any]) -> dict[str, Any]:
    """An earlier checkpoint has only the headline of its best scores, and no count of the validations since."""
    if best := notes.get("best"):
        scores = {split: {"vote": best[split], "members": dict.fromkeys(best[split])} for split in ("val", "test")}
        notes = {"best_in_full": {"scores": scores, "faults": {}}} | notes
    return {"since_best": 0} | notes


def upgrade_parity(check: dict[str, Any]) -> dict[str, Any]:
    """An earlier check has no layers, and compared only errors against fp32."""
    return {"layers": [], "precision": None} | check | {"rows": [{"check": "error"} | row for row in check["rows"]]}


def step_of_undated_weights(summary: dict[str, Any]) -> int:
    """Format 1 did not write the step into a file of weights."""
    return summary["steps"] if "test" in summary else 0


def recorded_modules(record: dict[str, Any], config: dict[str, Any], from_files: Collection[str]) -> dict[str, Any]:
    """The modules in own_code.json. Format 2 recorded only the module of each `_target_`, under its group's name."""
    modules = dict(record.get("modules", {}))
    for group in (group for group in config if group in record and group not in from_files):
        if not (target := str(config[group].get("_target_"))).startswith("lockstep."):
            modules[target.rpartition(".")[0]] = {"file": "", "digest": record[group]}
    return modules


def as_begun(config: dict[str, Any], frozen: dict[str, Any] | None, first_format: int) -> dict[str, Any]:
    """The settings, by dotted key, for which a resumed run keeps the defaults that it began with.

    A new job of an earlier format's sweep gets that format's defaults, since it will share a mean with the old jobs.
    """
    if not frozen and first_format > 2:
        return {}
    now = named_leaves(config, ".")
    then = named_leaves(frozen, ".") if frozen else _defaults_of(first_format, config)
    kept = {key: then[key] for key in _KEPT_WHEN_AUTO if now.get(key) == "auto" and key in then}
    if first_format <= 2:  # whose commands could name a key that has no effect
        kept["typed_keys"] = []
    return kept | {key: True for key in _FEWER_LAYERS if then.get(key) and key in now}


def kept_settings(config: dict[str, Any]) -> list[Any]:
    """What a job keeps from when it began."""
    return [*map(named_leaves(config, ".").get, (*_KEPT_WHEN_AUTO, *_FEWER_LAYERS))]


def _defaults_of(version: int, config: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, today's config as that format would have stored it: without the later keys, and then upgraded."""
    later = _NEW_IN_FORMAT_3 if version == 2 else _KEPT_WHEN_AUTO
    stored = {
        group: {name: value for name, value in section.items() if f"{group}.{name}" not in later}
        for group, section in config.items()
        if isinstance(section, dict)
    }
    found = named_leaves(upgrade_config(stored, 2), ".")
    found |= {"precision.convolutions": False, "precision.named_only": True}
    if version == 2:
        return found | {"normalize_images": config["normalize_images"]}
    linear_only = config["precision"].get("convolutions") is not True
    return found | {"train.eval_every": None, "train.log_every": 100, "precision.linear_only": linear_only}


def before_retuning(
    config: dict[str, Any], swept: Collection[str], begun: Callable[[], Iterable[dict[str, Any]]]
) -> dict[str, Any]:
    """A recipe's earlier values, if the runs that have `begun` did so with all of them and the config has today's.

    Any other difference may be one that the user means, and is refused as usual.
    """
    now = named_leaves(config, ".")
    kept: dict[str, Any] = {}
    for changes in _RETUNED.values():
        is_swept = any(key in swept or key.removesuffix(".name") in swept for key in changes)
        is_todays = all(now.get(key) == today for key, (_, today) in changes.items())
        if is_todays and not is_swept and _began_earlier(changes, begun()):
            kept |= {key: earlier for key, (earlier, _) in changes.items()}
    return kept


def _began_earlier(changes: dict[str, tuple[Any, Any]], configs: Iterable[dict[str, Any]]) -> bool:
    """By the first of these configs that has either version of the recipe."""
    earlier, today = zip(*changes.values(), strict=True)
    for config in configs:
        values = tuple(map(named_leaves(config, ".").get, changes))
        if values in (earlier, today):
            return values == earlier
    return False
