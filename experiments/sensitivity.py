"""python -m experiments.sensitivity: which layers does a low precision hurt, and which should be spared?"""

from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.config.composition import CONF

_ANALYSIS = "lockstep.experiments.running.sensitivity:plan_into_folder"


@hydra.main(str(CONF), "sensitivity", version_base="1.3")
def main(composed: DictConfig) -> None:
    cli.call_job(_job, composed)


def _job(values: dict[str, Any]) -> None:
    from lockstep.experiments.config.validation import validate
    from lockstep.experiments.executors import call_once
    from lockstep.experiments.running.sensitivity import print_plan
    from lockstep.experiments.schema.precision import Quantized
    from lockstep.launch.dist_env import dist_env
    from lockstep.report.sensitivity_page import RESULT, check_folder

    config = validate(values)
    precision = config.precision
    if not isinstance(precision, Quantized):
        raise UserError(f"{precision.name} quantises no layer. Name 8 or 4 bits: for instance, precision=nvfp4.")
    is_one_process = config.launcher.name in ("local", "slurm") and config.launcher.ranks in (None, 1)
    needs = {
        "precision.rules=[], which the plan will replace": not precision.rules,
        "precision.level=null": not precision.level,
        "precision.backend=auto": precision.backend not in ("te", "msamp"),
        "one process, with launcher=local or slurm": is_one_process and not dist_env(),
        "engine=auto": config.engine.name == "auto",
        "no layout": not config.layout.used,
        "no search or logger": not config.search and config.logger.name == "none",
    }
    if missing := [setting for setting, met in needs.items() if not met]:
        raise UserError(f"A sensitivity analysis needs {'; '.join(missing)}.")
    folder = Path(config.output_dir)
    check_folder(folder)
    if call_once(_ANALYSIS, config, folder / RESULT):
        print_plan(folder)


def command() -> None:
    cli.compose_and_call(main, with_a_script=["train.max_steps"])


if __name__ == "__main__":
    cli.run(command)
