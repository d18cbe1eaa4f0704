"""Makes one folder of `output_dir` and of hydra.run.dir or hydra.sweep.dir, before Hydra acts on either."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, open_dict

from lockstep.core.errors import UserError
from lockstep.experiments.cli import exit_statuses
from lockstep.experiments.config.composition import CONF, has_our_sweeper, per_job_settings, raw
from lockstep.experiments.config.overrides import spelled
from lockstep.report.console import print_messages

log = logging.getLogger("lockstep.config")

_NOT_GIVEN = (".", "${output_dir}")
_OF_ONE_JOB = re.compile(r"/(?=[^/]*\$\{hydra[:.]job\.(?:num|id)\})")  # the slash before a job's own part of a path


class OutputFolder(Callback):
    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _starting(config):
            folder = _choose(config, "run")
            # Hydra creates its folder before the config is checked, so it gets ours only if it has work to do there.
            config.hydra.run.dir = _created(folder) if per_job_settings(config) else "."
            config.output_dir = folder

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _starting(config):
            if has_our_sweeper(config.hydra):
                _split_off_subdir(config)
                config.output_dir = config.hydra.sweep.dir = _choose(config, "sweep")
            elif config.hydra.sweep.dir.startswith("~"):
                _set_for_jobs(config, "dir", os.path.expanduser(config.hydra.sweep.dir))  # noqa: PTH111


@contextmanager
def _starting(config: DictConfig) -> Iterator[None]:
    print_messages()
    if config.hydra.verbose and config.hydra.job_logging.get("root") is None:
        logging.basicConfig(stream=sys.stdout, format="[%(name)s][%(levelname)s] %(message)s")
    HydraConfig.instance().cfg = config  # type: ignore[assignment]  # for a path with ${hydra:job.name} in it
    with exit_statuses():  # Hydra would make a warning of an error, and go on
        yield
    HydraConfig.instance().cfg = None


def _choose(config: DictConfig, mode: str) -> str:
    """Choose between `output_dir` and Hydra's folder. The one on the command line wins, or else `output_dir`."""
    ours, theirs = raw(config)["output_dir"], raw(config.hydra[mode])["dir"]
    key = f"hydra.{mode}.dir"
    with open_dict(config.hydra):
        config.hydra.folders_as_given = [ours, theirs]  # a helper key may be there for them alone
    if "${hydra:runtime.output_dir}" in str(ours):
        if theirs in _NOT_GIVEN:
            config.hydra[mode].dir = _default()
        config.hydra.runtime.output_dir = _expanded(config.hydra[mode].dir)
    elif theirs not in _NOT_GIVEN:
        typed = {line.lstrip("+").partition("=")[0] for lines in raw(config.hydra.overrides).values() for line in lines}
        if ours == _default() or (key in typed and "output_dir" not in typed):
            return _expanded(config.hydra[mode].dir)
        if (key in typed) == ("output_dir" in typed) and config.hydra[mode].dir != config.output_dir:
            log.warning(f"{key} and output_dir name two folders. This uses output_dir.")
    return _expanded(config.output_dir)


def _default() -> str:
    return raw(OmegaConf.load(CONF / "train.yaml"))["output_dir"]


def _expanded(folder: object) -> str:
    if not (isinstance(folder, str) and folder):
        raise UserError(f"output_dir must be text, not {folder!r}.")
    return os.path.expanduser(folder)  # noqa: PTH111  # which, unlike Path's, leaves an unknown ~name alone


def _created(folder: str) -> str:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot use {folder}: {error.strerror}. Choose another output_dir.") from error
    return folder


def _split_off_subdir(config: DictConfig) -> None:
    """In `output_dir=sweep/job${hydra:job.num}`, the last part is the subdir."""
    for node, key in ((config, "output_dir"), (config.hydra.sweep, "dir")):
        folder, *subdir = _OF_ONE_JOB.split(str(raw(node)[key]), maxsplit=1)
        if _OF_ONE_JOB.match(f"/{folder}"):
            raise UserError(f"The jobs of a sweep share a folder. Put one in front, as in outputs/sweep/{folder}.")
        if subdir:
            node[key] = folder
            _set_for_jobs(config, "subdir", subdir[0])


def _set_for_jobs(config: DictConfig, key: str, value: str) -> None:
    """Set a key of hydra.sweep here and among the overrides, from which each job is composed anew."""
    config.hydra.sweep[key] = value
    config.hydra.overrides.hydra.append(f"hydra.sweep.{key}={spelled(value)}")
