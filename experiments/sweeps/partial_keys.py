"""Keys that only some choices of a group have. A sweep over the group gives such a key to those choices alone."""

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from lockstep.experiments.config.composition import GROUPS

# These stand in the config under every choice, and are refused or mean nothing under all but the ones listed.
_ONLY_WITH = {
    "precision.level": ("fp8", "fp8_current"),
    "schedule.cooldown": ("trapezoid",),
    "engine.zero_stage": ("auto", "deepspeed"),
    "engine.reduce_micro_batches": ("fsdp",),
    "engine.config": ("auto", "deepspeed"),
}
_ABSENT = object()


def is_under_a_group(override: Override) -> bool:
    group, dot, _ = override.key_or_group.partition(".")
    return group in GROUPS and bool(dot) and not override.is_delete()


def applies(override: Override, config: DictConfig) -> bool:
    """Whether the choices of groups in `config` take this key."""
    key = override.key_or_group
    section = config.get(key.partition(".")[0]) or {}
    adds = override.is_add() or override.is_force_add()
    if adds and ("_target_" in section or "library" in section):  # it goes to a constructor
        return True
    if not choice_takes(key, section.get("name")):
        return False
    return OmegaConf.select(config, key, default=_ABSENT, throw_on_resolution_failure=False) is not _ABSENT


def choice_takes(key: str, choice: str | None) -> bool:
    """Whether a key that stands in the config means something under this choice of its group."""
    if key == "precision.backend":
        return choice != "fp32"
    return key not in _ONLY_WITH or choice in _ONLY_WITH[key]
