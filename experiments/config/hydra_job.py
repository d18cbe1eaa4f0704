"""From a job as Hydra starts it to the values that Lockstep validates."""

import logging
import os
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, read_write

from lockstep.experiments.config.composition import as_chosen, raw, resolved

log = logging.getLogger("lockstep.config")

_PATHS = ("root", "path", "test_path", "file", "init_from", "tokenizer", "config", "python")  # in any section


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
