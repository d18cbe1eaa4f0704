"""Composing configs with Hydra, and rewording its errors."""

import hashlib
import io
import itertools
import logging
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import Container, DictConfig, OmegaConf, read_write

from lockstep.core.errors import UserError, nearest
from lockstep.core.trees import named_leaves
from lockstep.core.yaml_limits import DEEPEST, check_yaml
from lockstep.launch.slurm import own_job

CONF = (Path(__file__).parents[2] / "conf").resolve()
GROUPS = (
    "experiment",
    "model",
    "data",
    "optimizer",
    "schedule",
    "precision",
    "accelerator",
    "launcher",
    "engine",
    "logger",
    "search",
)
NO_PACKAGE_LINE = "An experiment's file must begin with the line `# @package _global_`. Put any comment below it."
log = logging.getLogger("lockstep.config")

_PATHS = ("root", "path", "test_path", "file", "init_from", "tokenizer", "config", "python")  # in any section


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def new_folder(parent: str) -> str:
    """Name a new, unique folder. A requeued SLURM job gets the one that the same command had before."""
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
    if not (job := own_job()):
        return f"{parent}/{name}"
    command = hashlib.sha256(ascii(sys.argv).encode()).hexdigest()[:6]
    ending = f"_job{job}-{command}"
    earlier = Path(parent).glob(f"*{ending}") if int(os.environ.get("SLURM_RESTART_COUNT", 0)) else ()
    return str(max(earlier, default=f"{parent}/{name}{ending}"))


# Hydra hands a sweep's cache on to its jobs, so that those in other processes get the same folder.
OmegaConf.register_new_resolver("new_folder", new_folder, replace=True, use_cache=True)
OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(3), replace=True, use_cache=True)
OmegaConf.register_new_resolver(
    "groups", lambda: "\n".join(f"  {group:<12} {', '.join(choices(group))}" for group in GROUPS), replace=True
)


def compose(overrides: Sequence[str], command: str = "train") -> DictConfig:
    """The config that a command would get, from outside a Hydra command."""
    GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return hydra.compose(command, list(overrides))


def resolved(config: DictConfig) -> dict[str, Any]:
    """Resolve a config into plain dicts and lists, without Hydra's own node."""
    from lockstep.experiments.config.secrets import with_references  # which --help does not wait for

    nodes = {str(key): config[key] for key in config if key != "hydra"}
    values = {
        key: OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node
        for key, node in nodes.items()
    }
    for group in ("model", "data", "optimizer"):
        if isinstance(own := values.get(group), dict) and "_target_" in own and "name" not in own:
            values[group] = raw(OmegaConf.load(CONF / group / "custom.yaml")) | own
    return with_references(values, raw(OmegaConf.masked_copy(config, list(nodes))))


def as_chosen(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Note the keys that were typed, and let `schedule=cosine` win over an experiment that sets `schedule.name`.

    Hydra merges the experiment after the group.
    """
    given = dict(line.lstrip("+").partition("=")[::2] for line in overrides)
    for group in given.keys() & GROUPS:
        section = values.get(group)
        is_named = isinstance(section, dict) and "name" in section and "library" not in section
        if is_named and given[group] in choices(group) and f"{group}.name" not in given:
            values = values | {group: values[group] | {"name": given[group]}}
    return values | {"typed_keys": sorted(given)}


def raw(config: Container) -> Any:
    """Convert a config to plain dicts and lists, with its interpolations left as they were written."""
    return OmegaConf.to_container(config)


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """Rewrite a command line, so that the habits of other Hydra projects work with our configs."""
    check_nesting(arguments)
    arguments = [_with_home_quoted(without_needless_plus(argument)) for argument in arguments]
    arguments.sort(key=lambda argument: argument not in ("-m", "--multirun"))  # argparse refuses it between overrides
    check_choices(arguments)
    flags = {argument.partition("=")[0] for argument in arguments}
    if flags & {"--config-path", "-cp"} and not flags & {"--config-dir", "-cd"}:
        arguments.insert(0, f"--config-dir={CONF}")  # so that their config can have `train` among its defaults
    return defer_to_jobs(arguments)


def check_nesting(arguments: Sequence[str]) -> None:
    """Hydra's parser recurses into each bracket."""
    for argument in arguments:
        depths = itertools.accumulate((letter in "[{(") - (letter in "]})") for letter in argument)
        if max(depths, default=0) > DEEPEST:
            raise UserError(f"{argument[:40]}... is nested more than {DEEPEST} levels deep, which is the limit.")


@contextmanager
def checked_config_files() -> Iterator[None]:
    """Check each of the user's YAML files just before Hydra loads it, which it has no hook for."""
    load = OmegaConf.load

    def check_and_load(file: Any) -> Any:
        path = Path(getattr(file, "name", "") if isinstance(file, io.IOBase) else file)
        if path.is_file() and not path.is_relative_to(CONF):
            check_yaml(path.read_bytes(), path)
        return load(file)

    OmegaConf.load = check_and_load  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        OmegaConf.load = load  # type: ignore[method-assign]


def without_needless_plus(override: str) -> str:
    """Drop the `+` of `+experiment=x`. Hydra would refuse it, since such groups are in our defaults list."""
    return re.sub(r"^\+\+?(?=(experiment|schedule|search)=)", "", override)


def _with_home_quoted(override: str) -> str:
    """A shell leaves the ~ in `data.path=~/t.csv` as it is, and Hydra's grammar takes one only in quotes."""
    key, _, value = override.partition("=")
    if key.startswith("-") or not value.startswith("~") or re.search(r"['\"\\]", value):
        return override
    return f"{key}={','.join(map(repr, value.split(',')))}"


def check_choices(arguments: Sequence[str]) -> None:
    """Refuse `precision=8` or `model=null` clearly, where Hydra would raise a bare ValueError."""
    for group, _, text in (argument.partition("=") for argument in arguments):
        if group in GROUPS:
            override = OverridesParser.create().parse_override(f"{group}={text}")
            if not override.is_sweep_override() and not isinstance(override.value(), str):
                raise UserError(_no_such_choice(group, text, choices(group)))


def _no_such_choice(group: str, choice: str, options: Sequence[str]) -> str:
    return f"There is no {group}={choice}. Nearest: {group}={nearest(choice, options)} (of {', '.join(options)})"


def defer_to_jobs(arguments: Sequence[str]) -> list[str]:
    """Let `-m precision=fp8,mxfp8 precision.around=bf16` through.

    Hydra first composes a sweep without its swept groups, and would miss the key there. It applies a sweep, even one
    over a single value, to the jobs alone.
    """
    lines = [text for text in arguments if re.match(r"[\w.]+=", text)]
    keyed = dict(zip(lines, OverridesParser.create().parse_overrides(lines), strict=True))
    if not any(override.key_or_group in GROUPS and override.is_sweep_override() for override in keyed.values()):
        return list(arguments)

    def deferred(text: str) -> str:
        if (
            re.match(r"(model|data|optimizer|precision|accelerator|logger)\.[\w.]+=.", text)
            and not keyed[text].is_sweep_override()
        ):
            return "{}=choice({})".format(*text.split("=", 1))
        return text

    return [deferred(text) for text in arguments]


def unknown_key(key: str, values: dict[str, Any]) -> str:
    """The message for a key that is not among `values`."""
    section = values.get(key.partition(".")[0])
    under = (
        f" with {key.partition('.')[0]}={section['name']}" if isinstance(section, dict) and "name" in section else ""
    )
    if isinstance(section, dict) and ("_target_" in section or "library" in section):
        return f"There is no key {key}. To pass it to the constructor, write +{key}=VALUE."
    if owners := _data_sets_with(key):
        return f"There is no key {key}{under}. Add the choice that it belongs to: {' or '.join(owners)}."
    keys = [*named_leaves(values, "."), *GROUPS]
    same_leaf = [other for other in keys if other.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"There is no key {key}{under}. Nearest: {nearest(key, same_leaf or keys)}"


def _data_sets_with(key: str) -> list[str]:
    files = {choice: OmegaConf.load(CONF / "data" / f"{choice}.yaml") for choice in choices("data")}
    sections = {choice: raw(file).get("data", raw(file)) for choice, file in files.items()}
    return [f"data={choice}" for choice, section in sections.items() if key in (f"data.{name}" for name in section)]


def explain(error: Exception, arguments: Sequence[str]) -> str:
    """An error of Hydra's or OmegaConf's in a few lines, with the nearest valid choice where there is one."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        return _no_such_choice(group, choice, error.options)
    if re.search(r"Could not override '\w+@experiment\.", str(error)):
        return NO_PACKAGE_LINE
    if found := re.match(r"Ambiguous value for argument '(.*?)=(.*)'\n", str(error)):
        key, value = found.groups()
        return (
            f"{key}={value} has several values. To sweep over them, add -m.\n"
            f"For a list, write '{key}=[{value}]', and for text, '{key}=\"{value}\"'."
        )
    if found := re.search(r"Could not override '(.*?)'\.\nTo append to your config", str(error)):
        pairs = (argument.partition("=") for argument in arguments)
        groups = [
            f"{key}={first}"
            for key, _, value in pairs
            if key in GROUPS and (first := value.split(",")[0]) in choices(key)
        ]
        own_keys = ("parity", "verdict", "sensitivity")
        command = next((name for name in own_keys if found[1].startswith(name[:3])), "train")
        values = resolved(compose(groups, command))
        if command != "train" and found[1] in named_leaves(values, "."):
            return f"{found[1]} is only for the {command} command. Drop it."
        return unknown_key(found[1], values)
    lines = str(error).split("\n\nConfig search path")[0].strip().splitlines()
    if error.__cause__ and "Error merging" in lines[0]:
        lines.append(str(error.__cause__).splitlines()[0])
    if isinstance(error, OverrideParseException):
        key, _, value = error.override.partition("=")
        example = f'{key}="{value}"' if value and not re.search("['\"]", value) else 'KEY="VALUE"'
        lines = [
            f"Cannot read the override {error.override}: {lines[0]}",
            f"Write KEY=VALUE. Quote text that has brackets, = or , twice, for the shell and for Hydra: '{example}'",
        ]
    return "\n".join(lines)


def has_our_sweeper(hydra: Any) -> bool:
    return hydra.sweeper._target_.endswith(".LockstepSweeper")


def has_a_searching_sweeper() -> bool:
    """Whether a sweeper of someone else's chooses by what each job returns."""
    return is_swept() and not HydraConfig.get().sweeper._target_.endswith((".LockstepSweeper", ".BasicSweeper"))


def is_swept() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def per_job_settings(config: DictConfig) -> list[str]:
    """List the Hydra settings in use that take effect only if Hydra itself starts the job, in its folder."""
    hydra = config.hydra
    in_use = {
        "hydra.job.chdir": hydra.job.chdir,
        "hydra.output_subdir": hydra.output_subdir,
        "hydra/job_logging": hydra.job_logging.get("root") is not None,
        "hydra.callbacks": set(hydra.callbacks) - {"output_folder"},
        "hydra.job.env_set": "${" in str(raw(hydra.job.env_set)),
    }
    return [name for name, used in in_use.items() if used]


def job_values(composed: DictConfig) -> dict[str, Any]:
    """Resolve a job's config into plain values, with its own `output_dir` and without helper keys."""
    from lockstep.experiments.config.validation import helper_keys, unknown_keys, without

    if not HydraConfig.initialized():  # a caller has passed its own config to `main`
        return resolved(composed)
    hydra: Any = HydraConfig.get()
    as_written = raw(composed) | {"hydra": raw(hydra)}
    with read_write(hydra), read_write(composed):
        if is_swept():
            composed.output_dir = hydra.sweep.dir
        elif hydra.run.dir == ".":
            hydra.run.dir = composed.output_dir
            hydra.runtime.output_dir = str(Path(hydra.runtime.cwd, composed.output_dir))
    values = as_chosen(resolved(composed), raw(hydra.overrides.task))
    if is_swept():
        values["output_dir"] = hydra.runtime.output_dir
    is_checked = is_swept() and has_our_sweeper(hydra)
    values = without(
        unknown_keys(values) if is_checked else helper_keys(values, as_written, raw(hydra.overrides.task)), values
    )
    return _after_chdir(values, Path(hydra.runtime.cwd)) if hydra.job.chdir else values


def _after_chdir(values: dict[str, Any], origin: Path) -> dict[str, Any]:
    """Keep finding the user's modules, and the paths that were right where the command was typed."""
    if values.get("launcher", {}).get("name") == "slurm":
        log.warning("launcher=slurm ignores hydra.job.chdir.")
        os.chdir(origin)
        return values
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)  # for the ranks that a launcher starts
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(str(origin / entry) for entry in ["", *search_path]))
    for section in filter(lambda section: isinstance(section, dict), values.values()):
        for key in (*_PATHS, *(["name"] if section.get("library") == "transformers" else [])):
            path = section.get(key)
            if isinstance(path, str) and not path.startswith("~") and (key == "root" or (origin / path).exists()):
                section[key] = str(origin / path)
    return values | {"output_dir": str(origin / values["output_dir"])}
