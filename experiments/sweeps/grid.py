"""From a sweep's overrides to its jobs' configs, without composing each one."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict

from lockstep.core.errors import UserError
from lockstep.experiments.config.composition import explain, resolved
from lockstep.experiments.config.validation import validate
from lockstep.experiments.schema import Config
from lockstep.experiments.sweeps.partial_keys import applies, is_under_a_group
from lockstep.experiments.sweeps.tabulation import label

log = logging.getLogger("lockstep.sweep")

# What is one thing for the whole sweep.
_SHARED = ("launcher", "output_dir", "metric", "sweep", "search", "verdict")


@dataclass(frozen=True)
class Job:
    number: int
    point: dict[str, str]  # the swept keys and their values here, in Hydra's grammar
    config: Config


class Grid:
    """Composing takes Hydra longer than training a small job. So this composes once for each choice of groups, and
    sets plain values on the result as Hydra itself would.
    """

    def __init__(self, arguments: Sequence[str], base: DictConfig, loader: ConfigLoader) -> None:
        self._base, self._loader = base, loader
        self._parser = OverridesParser.create(config_loader=loader)
        self._overrides = self._parser.parse_overrides(list(arguments))
        self.folder = Path(str(base.output_dir))
        swept = [override for override in self._overrides if override.is_sweep_override()]
        self.swept = {override.get_key_element(): override for override in swept if _count(override) != 1}
        uses = Counter(override.key_or_group for override in self._overrides)
        for override in swept:
            key = override.key_or_group
            if key.partition(".")[0] in _SHARED:
                raise UserError(f"A sweep has one {key}, so it cannot be swept. Run one sweep for each.")
            if not _count(override):
                raise UserError(f"{override.input_line} has no values, so the sweep has no jobs.")
            if uses[key] > 1:
                raise UserError(f"{key} is swept and also given again, which would undo the sweep. Give it once.")
        self._plain = [key for key, override in self.swept.items() if self._is_plain(override)]
        self._groups = [key for key, override in self.swept.items() if loader.get_group_options(override.key_or_group)]
        self._ignored = self._find_ignored()
        self._composed: dict[tuple[str, ...], DictConfig] = {}
        self._values: dict[str, Any] = {}

    def _is_plain(self, override: Override) -> bool:
        """Whether each value simply replaces the one before: it chooses no group and adds no key."""
        key = override.key_or_group
        if any("{" in (other.input_line or "").replace("${", "") for other in self._overrides):
            return False  # a mapping merges into what is there, so the order of the overrides matters
        return override.get_key_element() == key and not self._loader.get_group_options(key)

    def _find_ignored(self) -> dict[tuple[str, ...], set[str]]:
        """For each choice of the swept groups, the given keys that it lacks and another has.

        A key that none has is left in, to be refused.
        """
        given = [override for override in self._overrides if is_under_a_group(override)]
        if not given or not self._groups:
            return {}
        keys = {override.get_key_element() for override in given}
        lacking = {}
        for choice in itertools.product(*(self.swept[group].sweep_string_iterator() for group in self._groups)):
            point = self.first_point() | dict(zip(self._groups, choice, strict=True))
            config = self._loader.load_sweep_config(self._base, self._lines(point, without=keys))
            lacking[choice] = {override.get_key_element() for override in given if not applies(override, config)}
        unknown = set.intersection(*lacking.values())
        return {choice: own - unknown for choice, own in lacking.items()}

    def _ignored_at(self, point: Mapping[str, str]) -> set[str]:
        return self._ignored.get(tuple(point[group] for group in self._groups), set())

    def tell_ignored(self) -> None:
        for choice, keys in self._ignored.items():
            if keys:
                chosen = label(dict(zip(self._groups, choice, strict=True)))
                log.info(f"The jobs with {chosen} ignore what they have no use for: {', '.join(sorted(keys))}.")

    def first_point(self) -> dict[str, str]:
        return {
            key: str(value.start) if isinstance(value := o.value(), IntervalSweep) else next(o.sweep_string_iterator())
            for key, o in self.swept.items()
        }

    def points(self, limit: int) -> Iterator[dict[str, str]]:
        """Every combination, the last key changing fastest."""
        for key, override in self.swept.items():
            if not override.is_discrete_sweep():
                raise UserError(f"{key} is an interval, which has no end of values. List some, or add search=optuna.")
        check_size(math.prod(map(_count, self.swept.values())), limit)
        for values in itertools.product(*(override.sweep_string_iterator() for override in self.swept.values())):
            yield dict(zip(self.swept, values, strict=True))

    def overrides(self, point: Mapping[str, str]) -> list[str]:
        """A job's command line."""
        return self._lines(point, without=self._ignored_at(point))

    def _lines(self, point: Mapping[str, str], without: set[str]) -> list[str]:
        def line(override: Override) -> str:
            key = override.get_key_element()
            if not override.is_sweep_override():
                return override.input_line or ""
            return f"{key}={point[key] if key in point else next(override.sweep_string_iterator())}"

        return [line(override) for override in self._overrides if override.get_key_element() not in without]

    def job(self, number: int, point: dict[str, str]) -> Job:
        try:
            values = resolved(self._compose(point)) | {"output_dir": str(self.folder / str(number))}
            return Job(number, point, validate(values))
        except (UserError, HydraException) as error:
            cause = str(error) if isinstance(error, UserError) else explain(error, self.overrides(point))
            raise UserError(f"In job {number} ({label(point)}): {cause}" if point else cause) from None

    def _compose(self, point: dict[str, str]) -> DictConfig:
        """Valid until the next call."""
        choice = tuple(value for key, value in point.items() if key not in self._plain)
        if choice not in self._composed:
            self._composed[choice] = self._loader.load_sweep_config(self._base, self.overrides(point))
            with open_dict(self._composed[choice]):
                del self._composed[choice]["hydra"]
        ignored = self._ignored_at(point)
        for key in self._plain:
            if key in ignored:
                continue
            if point[key] not in self._values:  # Hydra's parser takes a millisecond
                self._values[point[key]] = self._parser.parse_override(f"key={point[key]}").value()
            OmegaConf.update(self._composed[choice], key, self._values[point[key]])
        return self._composed[choice]


def check_size(jobs: float, limit: int) -> None:
    if jobs > limit:
        raise UserError(
            f"This sweep has {jobs:,} jobs, and the limit is {limit:,}. If you mean it, raise sweep.max_jobs."
        )


def _count(override: Override) -> float:
    """Without walking a range, which a slip of the finger can make endless."""
    value: Any = override.value()
    if override.is_range_sweep():
        if not value.step:
            raise UserError(f"{override.input_line} has a step of 0.")
        if (estimate := math.ceil((value.stop - value.start) / value.step)) > 100_000:
            return estimate
    return sum(1 for _ in override.sweep_iterator()) if override.is_discrete_sweep() else math.inf
