"""DeepSpeed's JSON: generated from the config, with the user's own merged in. Nothing here imports torch."""

import json
import math
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves
from lockstep.experiments.schema import Config

# Lockstep owns the arithmetic, so these parts of DeepSpeed stay off. Each has the key that does the same here.
_OURS = {
    **dict.fromkeys(("fp16", "bf16", "bfloat16", "amp", "torch_autocast", "data_types"), "precision"),
    **dict.fromkeys(("communication_data_type", "msamp"), "precision.level"),
    "optimizer": "optimizer",
    "scheduler": "schedule",
    "gradient_clipping": "train.clip_norm",
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.batch_size",
    "gradient_accumulation_steps": "train.accumulate",
    "zero_optimization.stage": "engine.zero_stage",
}
# These move or cut up the flat buffer in which the update finds each tensor.
_UNSUPPORTED = ("offload", "sub_group_size", "zenflow", "mics_", "zero_hpz", "zero_quantized", "tensor_parallel")
_OFFLOAD = "zero_optimization.offload_optimizer"  # to the host, where the update then runs
_BUCKETS = {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
# By DeepSpeed's own limits, a model of up to a billion parameters would stay gathered from one pass to the next.
_GATHERED = {
    "stage3_max_live_parameters": 10**7,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 5 * 10**6,
    "stage3_param_persistence_threshold": 10**4,
}


def zero_settings(config: Config, ranks: int) -> dict[str, Any] | None:
    if config.zero_stage is None:
        return None
    accumulate = config.train.accumulate
    micro_batch = math.ceil(config.train.batch_size / (accumulate * ranks))
    settings: dict[str, Any] = {
        "train_batch_size": micro_batch * accumulate * ranks,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": 0.0,  # left out, it would clip at 1
        "fp16": {"enabled": False},
        "bf16": {"enabled": False},
        "zero_optimization": {"stage": config.zero_stage, "sub_group_size": 10**12},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    if config.zero_stage == 3:  # it would replace `F.linear` for the whole process, by one that no precision converts
        settings["zero_optimization"]["memory_efficient_linear"] = False
    fixed = named_leaves(settings, ".")
    settings["zero_optimization"] |= _BUCKETS | (_GATHERED if config.zero_stage == 3 else {})
    for key, value in named_leaves(_read(config.engine.config), ".").items():
        if value == "auto" or value == fixed.get(key, ...):
            continue
        ours = _OURS.get(key) or _OURS.get(key.partition(".")[0])
        if ours or key in fixed or not _is_supported(key, value, config.zero_stage):
            fix = f"Remove it, and set {ours} in its place" if ours else "Lockstep's update cannot follow it. Remove it"
            raise UserError(f"{config.engine.config} sets {key} to {json.dumps(value)}, which conflicts. {fix}.")
        *sections, name = key.split(".")
        place = settings
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return settings


def _is_supported(key: str, value: Any, stage: int) -> bool:
    offloads = stage > 0 and ((key, value) == (f"{_OFFLOAD}.device", "cpu") or key == f"{_OFFLOAD}.pin_memory")
    return offloads or value in (False, "none") or not any(word in key for word in _UNSUPPORTED)


def _read(file: str | None) -> dict[str, Any]:
    try:
        settings = json.loads(Path(file).read_bytes()) if file else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read engine.config={file}: {error}. Give a JSON file.") from error
    if not isinstance(settings, dict):
        raise UserError(f"engine.config={file} must hold one JSON object.")
    return settings
