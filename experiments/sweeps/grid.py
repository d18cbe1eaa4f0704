"""From a sweep's overrides to its jobs' configs, without composing each one."""

import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path, PurePath
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves, tree_map
from lockstep.experiments.config.composition import (
    as_chosen,
    explain,
    per_job_settings,
    raw,
    resolved,
    without_needless_plus,
)
from lockstep.experiments.config.overrides import applies, is_under_a_group, parsed, spelled
from lockstep.experiments.config.validation import helper_keys, validate, without
from lockstep.experiments.executors import Job
from lockstep.experiments.running.manifest import ABSENT, Point, bare, label

log = logging.getLogger("lockstep.sweep")

# What is one thing for the whole sweep.
_SHARED = ("launcher", "output_dir", "metric", "sweep", "search", "verdict", "allow_changed_code")


@dataclass
class _Composition:
    """The config of one choice of groups."""

    config: DictConfig
    as_written: dict[str, Any]
    hydra_settings: list[str]
    asks_hydra: bool  # for its job's number or folder
    is_literal: bool  # without interpolations, and so the same in each job but for the swept values
    values: dict[str, Any] | None = None  # of its first job
    helpers: Sequence[str] = ()


class Grid:
    """Composing takes Hydra longer than training a small job. So this composes once for each choice of groups, and
    sets plain values on the result as Hydra itself would.
    """

    def __init__(self, arguments: Sequence[str], base: DictConfig, loader: ConfigLoader) -> None:
        self._base = base
        self._loader = loader
        self.arguments = list(arguments)
        self._overrides = OverridesParser.create(config_loader=loader).parse_overrides(self.arguments)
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
        self._is_group: dict[str, bool] = {}
        self._groups = [key for key in self.swept if self.is_group(key)]
        # A mapping merges into what is there, so the order of the overrides matters.
        merges = any("{" in argument.replace("${", "") for argument in arguments)
        # Those whose every value simply replaces the one before.
        self._plain = [key for key in self.swept if not (merges or key in self._groups or key.startswith("~"))]
        self._ignored = self._find_ignored()
        self._compositions: dict[tuple[str, ...], _Composition] = {}

    def over(self, arguments: Sequence[str], points: Sequence[Point]) -> "Grid":
        """The grid of `arguments`, if they swept the values of these points."""
        keys = set(map(bare, points[0]))
        lines = [line for line in arguments if bare(line.partition("=")[0]) not in keys]
        for key in points[0]:
            if values := dict.fromkeys(point[key] for point in points if point[key] != ABSENT):
                lines.append(f"{key}=choice({','.join(values)})")
        return Grid(lines, self._base, self._loader)

    def is_group(self, key: str) -> bool:
        if key not in self._is_group:
            hydra = self._base.hydra
            group = key.lstrip("+~").partition("@")[0]
            options = self._loader.get_group_options(
                group, config_name=hydra.job.config_name, overrides=raw(hydra.overrides.hydra)
            )
            self._is_group[key] = bool(options)
        return self._is_group[key]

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
            config = self._loader.load_sweep_config(self._base, self._lines(point, left_out=keys))
            lacking[choice] = {override.get_key_element() for override in given if not applies(override, config)}
        unknown = set.intersection(*lacking.values())
        return {choice: own - unknown for choice, own in lacking.items()}

    def _ignored_at(self, point: Mapping[str, str]) -> set[str]:
        return self._ignored.get(tuple(point[group] for group in self._groups), set())

    def tell_ignored(self) -> None:
        for choice, keys in self._ignored.items():
            if keys:
                chosen = label(dict(zip(self._groups, choice, strict=True)))
                log.info(f"The jobs with {chosen} have no use for {', '.join(sorted(keys))}.")

    def first_point(self) -> Point:
        point = {}
        for key, override in self.swept.items():
            sweep = override.value()
            point[key] = (
                str(sweep.start) if isinstance(sweep, IntervalSweep) else next(override.sweep_string_iterator())
            )
        return point

    def points(self, limit: int) -> Iterator[Point]:
        """Every combination, the last key changing fastest."""
        for key, override in self.swept.items():
            if not override.is_discrete_sweep():
                raise UserError(f"{key} is an interval, which has no end of values. List some, or add search=optuna.")
        check_size(math.prod(map(_count, self.swept.values())), limit)
        for values in itertools.product(*(override.sweep_string_iterator() for override in self.swept.values())):
            yield dict(zip(self.swept, values, strict=True))

    def overrides(self, point: Mapping[str, str]) -> list[str]:
        """A job's command line."""
        return self._lines(point, left_out=self._ignored_at(point))

    def _lines(self, point: Mapping[str, str], left_out: set[str]) -> list[str]:
        def line(override: Override) -> str:
            key = override.get_key_element()
            if override.is_sweep_override():
                return f"{key}={point[key] if key in point else next(override.sweep_string_iterator())}"
            return str(override.input_line) if override.is_delete() else f"{key}={override.get_value_element_as_str()}"

        left_out = left_out | {key for key, value in point.items() if value == ABSENT}
        return [line(override) for override in self._overrides if override.get_key_element() not in left_out]

    def job(self, number: int, point: Point, folder: str | None = None) -> Job:
        """Without a `folder`, it gets the one that hydra.sweep.subdir names."""
        with self._explained(number, point):
            own = self._composition(point)
            if own.asks_hydra:
                folder = self._describe(number, point, folder)
            folder = folder or str(number)
            values = self._values(own, point) | {"output_dir": str(self.folder / folder)}
            return Job(validate(without(own.helpers, values)), number, point, folder, own.hydra_settings)

    def _values(self, own: _Composition, point: Point) -> dict[str, Any]:
        if own.values and own.is_literal:  # resolving takes most of the time that a job costs here
            for key, value in self._plain_values(point).items():
                *path, name = key.split(".")
                reduce(getitem, path, own.values)[name] = value
            return tree_map(lambda value: value, own.values)
        values = as_chosen(resolved(self._config_at(point)), self.overrides(point))
        if own.values is None:
            own.values = tree_map(lambda value: value, values)
            own.helpers = helper_keys(values, own.as_written, self.arguments)
        return values

    def value_of(self, key: str, point: Point) -> str:
        """Of any key or group, swept or not."""
        with self._explained(0, point):
            if self._composition(point).asks_hydra:
                self._describe(0, point, "0")
            config = self._config_at(point)
            if self.is_group(key):
                return config.hydra.runtime.choices.get(bare(key)) or ABSENT
            value = OmegaConf.select(config, bare(key), default=...)
            if "oc.env" in str(self._composition(point).as_written):  # whose value may be a secret
                value = named_leaves(resolved(config), ".").get(bare(key), value)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
            return ABSENT if value is ... else spelled(value)

    def enter(self, job: Job) -> None:
        """Make `HydraConfig.get()` this job's, for the user's code."""
        self._describe(job.number, job.point, job.folder)

    @contextmanager
    def _explained(self, number: int, point: Point) -> Iterator[None]:
        try:
            yield
        except (UserError, HydraException, OmegaConfBaseException) as error:
            cause = str(error) if isinstance(error, UserError) else explain(error, self.overrides(point))
            raise UserError(f"In job {number} ({label(point)}): {cause}" if point else cause) from None

    def _composition(self, point: Point) -> _Composition:
        choice = tuple("?" if key in self._plain and value != ABSENT else value for key, value in point.items())
        if choice not in self._compositions:
            config = self._loader.load_sweep_config(self._base, self.overrides(point))
            as_written = raw(config)
            config.output_dir = config.hydra.sweep.dir = str(self.folder)
            text = str([self.arguments, {key: value for key, value in raw(config).items() if key != "hydra"}])
            settings = per_job_settings(config)
            if raw(config.hydra.job.env_set) != raw(self._base.hydra.job.env_set):
                settings.append("hydra.job.env_set")
            asks_hydra = "${hydra" in text or as_written["hydra"]["sweep"]["subdir"] != "${hydra.job.num}"
            is_literal = "${" not in text and not any(re.search(r"[.\[]\d", key) for key in self._plain)
            self._compositions[choice] = _Composition(config, as_written, settings, asks_hydra, is_literal)
        return self._compositions[choice]

    def _plain_values(self, point: Point) -> dict[str, Any]:
        keys = [key for key in self._plain if key not in self._ignored_at(point) and point[key] != ABSENT]
        return {bare(key): parsed(point[key]) for key in keys}

    def _config_at(self, point: Point) -> DictConfig:
        """Valid until the next call."""
        config = self._composition(point).config
        for key, value in self._plain_values(point).items():
            OmegaConf.update(config, key, value)
        return config

    def _describe(self, number: int, point: Point, folder: str | None) -> str:
        """Fill in what Hydra's launchers do, for interpolations to read. Returns the job's folder."""
        config = self._config_at(point)
        HydraConfig.instance().cfg = config  # type: ignore[assignment]  # `set_config` would copy it for each job
        hydra = config.hydra
        lines = self.overrides(point)
        style = hydra.job.config.override_dirname
        named = sorted(line for line in lines if line.lstrip("+~").partition("=")[0] not in style.exclude_keys)
        hydra.job.override_dirname = style.item_sep.join(named).replace("=", style.kv_sep)
        hydra.job.num = number
        hydra.job.id = number
        hydra.overrides.task = lines
        folder = folder or PurePath(hydra.sweep.subdir).as_posix()
        hydra.runtime.output_dir = str((self.folder / folder).absolute())
        return folder


def with_params(arguments: Sequence[str], params: Mapping[str, Any]) -> list[str]:
    """The overrides of hydra.sweeper.params come first, and the command line's take their place."""
    lines = {}
    for line in (without_needless_plus(f"{key}={value}") for key, value in params.items()):
        lines[bare(line.partition("=")[0])] = line
    rest = [line for line in arguments if bare(line.partition("=")[0]) not in lines]
    lines |= {key: line for line in arguments if (key := bare(line.partition("=")[0])) in lines}
    return [*lines.values(), *rest]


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
