"""Overrides in Hydra's grammar: the spellings of a value, and the keys that only some choices of a group have."""

import re
from collections.abc import Hashable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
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


@cache
def parsed(text: str) -> Any:
    if re.fullmatch(r"0|[1-9]\d*", text):  # Hydra's parser takes a millisecond, and most values are seeds
        return int(text)
    return OverridesParser.create().parse_override(f"key={text}").value()


def spelled(value: Any) -> str:
    """The inverse of `parsed`."""
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{spelled(each)}' for key, each in value.items())}}}"
    if isinstance(value, str) and not (re.fullmatch(r"[\w./-]+", value, re.ASCII) and parsed(value) == value):
        return QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else str(value)


@cache
def meaning(text: str) -> Hashable:
    """Equal for the spellings of one value, such as 1, 1.0 and 1e0."""

    def of(value: Any) -> Hashable:
        if isinstance(value, list):
            return tuple(map(of, value))
        if isinstance(value, dict):
            return frozenset((key, of(each)) for key, each in value.items())
        with suppress(InvalidOperation):
            if (number := Decimal(str(value))).is_finite():
                return number
        return str(value)

    return of(parsed(text))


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
